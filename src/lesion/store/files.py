"""Whole files or none: everything is written beside its place and then renamed."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from lesion.core.errors import LesionError, RunError, first_line
from lesion.core.family_file import read_json

FORMAT_VERSION = 1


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


def write_document(path: Path, document: dict[str, Any]) -> None:
    write_text(path, json.dumps({"format_version": FORMAT_VERSION, **document}, indent=1, allow_nan=False) + "\n")


def read_document(path: Path) -> dict[str, Any]:
    document = read_json(path)
    require_version(path, document.get("format_version") if isinstance(document, dict) else None)
    return document


def require_version(path: Path, version: Any) -> None:
    if not isinstance(version, int):
        raise LesionError(f"{path} was not written by lesion, or has been damaged. Restore it, or use a new folder.")
    if version > FORMAT_VERSION:
        raise LesionError(f"{path} has format {version}, and this lesion reads up to {FORMAT_VERSION}. Upgrade lesion.")


def write_table(path: Path, table: pa.Table, **notes: str) -> None:
    with atomic(path) as stream:
        labelled = table.replace_schema_metadata({"format_version": str(FORMAT_VERSION), **notes})
        pq.write_table(labelled, stream, compression="zstd", write_page_checksum=True)


class DamagedFileError(LesionError):
    def __init__(self, path: Path, cause: BaseException) -> None:
        super().__init__(
            f"{path} is cut off or damaged ({first_line(cause)}). Delete it and run the study again to redo it."
        )


def read_table(path: Path, columns: list[str] | None = None) -> pa.Table:
    try:
        with pq.ParquetFile(path, page_checksum_verification=True) as file:
            table = file.read(columns)
    except (pa.ArrowException, OSError) as error:
        raise DamagedFileError(path, error) from error
    version = (table.schema.metadata or {}).get(b"format_version")
    require_version(path, version and int(version))
    return table
