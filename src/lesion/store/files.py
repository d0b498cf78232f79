"""Whole files or none: everything is written beside its place and then renamed."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from lesion.core.errors import LesionError, RunError, first_line
from lesion.records.base import FORMAT_VERSION

REDO = "Delete it, and run the command that wrote it again."


class DamagedFileError(LesionError):
    def __init__(self, path: Path, cause: BaseException) -> None:
        super().__init__(f"{path} is cut off or damaged ({first_line(cause)}). {REDO}")


class EditedFileError(LesionError):
    def __init__(self, path: Path, what: str) -> None:
        super().__init__(f"{path} was edited: {what}. Restore it; or delete it, and run its command again.")


@contextmanager
def atomic(path: Path) -> Iterator[IO[bytes]]:
    draft = path.with_name(f".{path.name}.{os.getpid()}.draft")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with draft.open("wb") as stream:
                yield stream
                stream.flush()
                os.fsync(stream.fileno())
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise RunError(
            f"Cannot write {path}: {error.strerror or first_line(error)}. Finished work is kept: make room or fix the "
            "permissions, and run the same command again."
        ) from error


def write_text(path: Path, text: str) -> None:
    with atomic(path) as stream:
        stream.write(text.encode())


def require_version(path: Path, version: object) -> int:
    if not isinstance(version, int) or version < 1:
        raise LesionError(f"{path} was not written by lesion, or was edited. Restore it, or use a new folder.")
    if version > FORMAT_VERSION:
        raise LesionError(f"{path} has format {version}, and this lesion reads up to {FORMAT_VERSION}. Upgrade lesion.")
    return version
