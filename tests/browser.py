"""The system's Chromium, on local files and with no network."""

import shutil
from contextlib import contextmanager

from playwright.sync_api import sync_playwright

OFFLINE = ["--disable-gpu", "--disable-quic", "--disable-sync", "--host-resolver-rules=MAP * ~NOTFOUND"]


@contextmanager
def opened():
    """Gives a function from a file to its page and the list of its errors."""
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=OFFLINE)

        def visit(path):
            page, errors = browser.new_page(viewport={"width": 1440, "height": 900}, offline=True), []
            page.set_default_timeout(120_000)
            page.on("pageerror", lambda error: errors.append(str(error)))
            page.on("console", lambda message: message.type == "error" and errors.append(message.text))
            page.goto(path.as_uri())
            return page, errors

        yield visit
        browser.close()
