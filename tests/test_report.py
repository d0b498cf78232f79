import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pandas as pd
import pytest
from architectures import save_tiny
from studies import write_rows
from test_run import run

import lesion
from lesion.records.verdict import Verdict
from lesion.report.terminal import show_verdict
from lesion.tools.families import find_families

AXES = ["<script>x</script>", "=1+1", "$a_b$ & 50%", "../up", "العربية", "中文", "[red]\x1b[2J"]


@pytest.fixture(scope="module")
def awkward(tmp_path_factory):
    folder = tmp_path_factory.mktemp("awkward")
    save_tiny("granitemoe", folder / "model")
    for index, axis in enumerate(AXES):
        write_rows(folder / f"{index}.jsonl", ({"text": f"{n} <img src=x> {axis}"} for n in range(16)))
    corpus = {"data": {axis: f"{index}.jsonl" for index, axis in enumerate(AXES)}, "items": 8}
    study = lesion.Study(
        model="model", atlas=corpus, passes={"<b>$": corpus}, controls={"random_draws": 2, "load_matched": False}
    )
    return run(study.within(folder), folder / "run")


def test_names_and_texts_stay_text_in_the_page(awkward):
    page = (awkward.path / "report.html").read_text()
    assert "<script" not in page and "<img" not in page and "&lt;script&gt;" in page
    assert not re.search(r'(?:src|href)="(?!data:|#)', page)
    assert "<script" not in awkward._repr_html_()


def test_exports_are_escaped(awkward, tmp_path):
    awkward.export(tmp_path)
    assert (tmp_path / "damage.pdf").read_bytes().startswith(b"%PDF") and "中文" in (
        tmp_path / "damage.svg"
    ).read_text()
    assert pd.read_csv(tmp_path / "verdicts.csv")["family"].tolist() == ["'" * (axis == "=1+1") + axis for axis in AXES]
    assert r"\$a\_b\$ \& 50\%" in (tmp_path / "passes.tex").read_text()
    written = list(map(Path, find_families(awkward.path, export=tmp_path / "families").exported))
    assert {path.parent for path in written} == {tmp_path / "families"}
    assert [json.loads(path.read_text())["axis"] for path in written] == AXES


def test_the_terminal_obeys_no_name(awkward, capsys):
    show_verdict(Verdict(**awkward.verdict), awkward.path)
    shown = capsys.readouterr().out
    assert "\x1b" not in shown and r"[red]\x1b[2J" in shown


def test_tables_and_figures_hold_the_verdicts_numbers(finished):
    audit = lesion.load(finished.path)
    row = audit.tables["passes"].set_index(["family", "pass"]).loc["gamma", "long"]
    result = audit.verdict["families"]["gamma"]["passes"]["long"]
    assert (row["on_target"], row["high"], row["outcome"]) == (
        result["on_target"],
        result["on_target_ci"][1],
        "entangled",
    )
    assert audit.figures["damage"].axes[1].images[0].get_array()[2, 3] == result["worst_off_target"]


@pytest.mark.skipif(not shutil.which("chromium"), reason="Chromium is not installed")
def test_a_browser_shows_the_whole_report(awkward, tmp_path):
    quiet = [
        "--disable-gpu",
        "--disable-quic",
        "--no-first-run",
        "--disable-background-networking",
        "--disable-component-update",
        "--disable-sync",
    ]
    offline = [
        "--host-resolver-rules=MAP * ~NOTFOUND",
        f"--user-data-dir={tmp_path}",
        *["--no-sandbox"] * (os.geteuid() == 0),
    ]
    address = (awkward.path / "report.html").as_uri()
    page = subprocess.run(
        ["chromium", "--headless", *quiet, *offline, "--dump-dom", address], capture_output=True, text=True, timeout=120
    ).stdout
    assert page.count("<svg") == len(awkward.figures) and page.count("<dt>") == len(AXES)
    assert "We audited model" in page and "العربية" in page and "<script" not in page
