"""Where an engine's answers are kept: a file for each, named by the hash of all that decided it.

Nothing is locked. An entry appears by a rename and carries a checksum, so a kill, a crash or another run can at worst
cost its being computed again.
"""

import hashlib
import os
import re
import shutil
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Protocol

from lesion.core.errors import LesionError
from lesion.core.sizes import parse_bytes

DEFAULT_LIMIT = "2GB"
LEAST_CHARGE = 2**14
"""What the smallest entry counts for, in bytes. This bounds the number of files."""
LEFT_FREE = 2**30
"""Of the disk, or a twentieth of a small one: the run's own folder may need it."""
IN_MEMORY = 2**28
ENTRY = re.compile(r"[0-9a-f]{64}(\.\w+\.draft)?")
CHECKSUM_BYTES = 32


class Cache(Protocol):
    def get(self, key: str) -> bytes | None: ...

    def put(self, key: str, contents: bytes) -> None: ...


class MemoryCache:
    """For the length of one command. Once full it takes no more, since the oldest entries are the next ones wanted."""

    def __init__(self, limit: int = IN_MEMORY) -> None:
        self._entries: dict[str, bytes] = {}
        self._room = limit

    def get(self, key: str) -> bytes | None:
        return self._entries.get(key)

    def put(self, key: str, contents: bytes) -> None:
        if len(contents) <= self._room:
            self._entries[key] = contents
            self._room -= len(contents)


class DiskCache:
    def __init__(self, path: Path, limit: int, warn: Callable[[str], None]) -> None:
        self.path, self.limit, self._warn = path, limit, warn
        self._writable = True
        self._room = 0
        """What may be added before the folder is measured again."""

    @staticmethod
    def of_user(warn: Callable[[str], None]) -> "DiskCache":
        """As the environment says. Nothing is created yet."""
        caches = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
        home = os.path.expanduser(os.environ.get("LESION_CACHE") or os.path.join(caches, "lesion"))
        size = os.environ.get("LESION_CACHE_SIZE") or DEFAULT_LIMIT
        try:
            limit = 0 if size == "0" else parse_bytes(size)
        except LesionError:
            raise LesionError(f"Cannot read LESION_CACHE_SIZE={size!r}. Write it like 8GB or 512MiB.") from None
        return DiskCache(Path(home, "lesion-results").absolute(), limit, warn)

    def open(self) -> bool:
        """Whether it can be used. Others must not read it, and could plant any score if they could write to it."""
        if not self.limit:
            return False
        try:
            self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
            status = self.path.stat()
        except OSError as error:
            fault = f"cannot be opened ({error.strerror})"
        else:
            if os.name != "posix" or (status.st_uid == os.geteuid() and not status.st_mode & 0o077):
                return True
            fault = "is not private to you"
        self._warn(f"Running without the cache: {self.path} {fault}. Set LESION_CACHE to a new folder of your own.")
        return False

    def get(self, key: str) -> bytes | None:
        try:
            stored = self._place(key).read_bytes()
        except OSError:
            return None
        checksum, contents = stored[:CHECKSUM_BYTES], stored[CHECKSUM_BYTES:]
        if checksum != _checksum(key, contents):
            return None
        with suppress(OSError):
            os.utime(self._place(key))  # the longest unused go first
        return contents

    def put(self, key: str, contents: bytes) -> None:
        charge = max(LEAST_CHARGE, CHECKSUM_BYTES + len(contents))
        if not self._writable or charge > self.limit // 2:
            return
        try:
            if charge > self._room:
                self._make_room(charge)
            self._room -= charge
            disk = shutil.disk_usage(self.path)
            if disk.free - charge < min(LEFT_FREE, disk.total // 20):
                self._stop_writing("its disk is nearly full")
            else:
                self._write(key, contents)
        except OSError as error:
            self._stop_writing(error.strerror)

    def _place(self, key: str) -> Path:
        return self.path / key[:2] / key

    def _write(self, key: str, contents: bytes) -> None:
        place = self._place(key)
        place.parent.mkdir(mode=0o700, exist_ok=True)
        handle, draft = tempfile.mkstemp(".draft", f"{key}.", place.parent)
        try:
            with open(handle, "wb") as stream:
                stream.writelines([_checksum(key, contents), contents])
            with suppress(FileNotFoundError):  # another run has just made room
                os.replace(draft, place)
        finally:
            Path(draft).unlink(missing_ok=True)

    def _make_room(self, charge: int) -> None:
        """For a tenth of the limit at a time, since other runs add to the folder too. Drafts age like entries."""
        self._room = max(charge, self.limit // 10)
        entries = []
        for path in self.path.glob("??/*"):
            if ENTRY.fullmatch(path.name):
                with suppress(FileNotFoundError):
                    status = path.stat()
                    entries.append((status.st_mtime_ns, max(LEAST_CHARGE, status.st_size), str(path)))
        held = self._room
        for _, size, name in sorted(entries, reverse=True):
            held += size
            if held > self.limit:
                Path(name).unlink(missing_ok=True)

    def _stop_writing(self, cause: str | None) -> None:
        self._writable = False
        self._warn(f"Nothing more is added to the cache in {self.path}: {cause}. The results are not affected.")


def _checksum(key: str, contents: bytes) -> bytes:
    """It covers the key, so that an entry under another's name is not believed."""
    total = hashlib.sha256(key.encode())
    total.update(contents)
    return total.digest()
