"""A source's `path` as rows: one file, or those of a folder, a glob or a zip archive."""

import glob
import os
import zipfile
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from lesion.core.errors import LesionError, first_line
from lesion.study.files import require_file
from lesion.study.readers import documents, json_rows, tables, workbooks
from lesion.study.readers.opening import LARGEST_FILE, STREAM_ERRORS, DataFile
from lesion.study.readers.rows import IsHeader, Row, named
from lesion.study.source import Source

TABLES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", *workbooks.SUFFIXES)
MOST_FILES, MOST_IN_ARCHIVE = 10**6, 2000
BATCH_BYTES = 16 * 10**6


@dataclass(frozen=True)
class LocalFiles:
    source: Source
    files: list[DataFile]
    are_documents: bool
    passed_over: Counter[str] = field(default_factory=Counter)
    """Files that are not text, by suffix."""
    commit = None
    partial = False

    def rows(self, is_header: IsHeader) -> Iterator[Row]:
        for file in self.files:
            yield from documents.rows(file) if self.are_documents else _rows(file, self.source, is_header)

    def notes(self) -> list[str]:
        notes = []
        if len(self.files) > 1:
            notes.append(f"From {len(self.files):,} files.")
        if self.passed_over:
            kinds = ", ".join(f"{count:,} {suffix}" for suffix, count in sorted(self.passed_over.items()))
            notes.append(f"Files not read: {kinds}.")
        return notes


def find_files(source: Source, folder: Path, path: Path) -> LocalFiles:
    """`path` is the source's, as seen from the study's `folder`."""
    if os.path.isdir(path):
        return _collection(source, path, _walk(source, path, "**/*"), any_suffix=False)
    written = path.relative_to(folder) if path.is_relative_to(folder) else path  # the folder's own name is no pattern
    if not os.path.exists(path) and glob.has_magic(str(written)):
        fixed = next(index for index, part in enumerate(written.parts) if glob.has_magic(part))
        root, pattern = folder.joinpath(*written.parts[:fixed]), "/".join(written.parts[fixed:])
        return _collection(source, path, _walk(source, root, pattern), any_suffix=not pattern.endswith("*"))
    require_file(path, LARGEST_FILE)
    files = _members(source, path) if path.suffix.lower() == ".zip" else [DataFile(path, path.name, source.encoding)]
    if len(files) != 1:
        return _collection(source, path, files, any_suffix=False)
    if files[0].suffix in (*TABLES, ".txt"):
        return LocalFiles(source, files, are_documents=False)
    if files[0].suffix in documents.SUFFIXES:
        return LocalFiles(source, files, are_documents=True)
    raise LesionError(
        f"Cannot read {files[0]}. Save it as .jsonl, .json, .csv, .tsv, .parquet, .xlsx or .txt, which may be "
        "compressed (.gz, .bz2, .xz, .zst, .zip); or unpack it, and name the folder."
    )


def _is_litter(name: str) -> bool:
    """What systems and editors leave beside a user's files."""
    parts = PurePosixPath(name).parts
    hidden = any(part.startswith((".", "~$", "__MACOSX", "__pycache__")) and part != ".." for part in parts)
    return hidden or name.endswith("~") or parts[-1].lower() in ("thumbs.db", "desktop.ini")


def _walk(source: Source, root: Path, pattern: str) -> list[DataFile]:
    files: dict[Path, DataFile] = {}
    for path in _matches(root, pattern):
        name = os.fsencode(path.relative_to(root).as_posix()).decode(errors="replace")
        if path.is_file() and not _is_litter(name):
            files[path] = DataFile(path, name, source.encoding)
        if len(files) > MOST_FILES:
            raise LesionError(f"{root} has more than the limit of {MOST_FILES:,} files. Name a part of it.")
    return list(files.values())


def _matches(root: Path, pattern: str) -> Iterator[Path]:
    if pattern.endswith("**"):
        pattern += "/*"
    try:
        yield from root.glob(pattern)
    except ValueError as error:
        raise LesionError(f"{pattern} is not a pattern ({first_line(error)}). Write it like **/*.txt.") from error


def _members(source: Source, path: Path) -> list[DataFile]:
    try:
        with zipfile.ZipFile(path) as archive:
            members = [each for each in archive.infolist() if not each.is_dir() and not _is_litter(each.filename)]
    except STREAM_ERRORS as error:
        raise LesionError(f"Cannot read {path}: it is damaged or cut short ({first_line(error)}).") from error
    if len(members) > MOST_IN_ARCHIVE or sum(each.file_size for each in members) > LARGEST_FILE:
        raise LesionError(f"{path} holds too much to read in place. Unpack it, and name the folder.")
    return [DataFile(path, each.filename, source.encoding, each.filename) for each in members]


def _collection(source: Source, place: Path, files: list[DataFile], any_suffix: bool) -> LocalFiles:
    """With `any_suffix` the user has chosen the kind of file, so whatever is no table is a document."""
    shards, texts, passed_over = [], [], Counter[str]()
    any_suffix = any_suffix or not any(file.suffix for file in files)
    for file in sorted(files, key=lambda file: file.name):
        if file.suffix in TABLES:
            shards.append(file)
        elif any_suffix or file.suffix in documents.SUFFIXES:
            texts.append(file)
        else:
            passed_over[file.suffix or "without a suffix"] += 1
    if shards and all(file.name.upper().startswith(("README", "LICENSE")) for file in texts):
        passed_over.update(file.name for file in texts)
        return LocalFiles(source, shards, False, passed_over)
    if shards:
        raise LesionError(
            f"{place} holds both tables ({shards[0].name}) and documents ({texts[0].name}). "
            f'Choose with a pattern that ends like "/**/*{texts[0].suffix}".'
        )
    if not texts:
        others = f" It has only other files ({', '.join(passed_over)}): save them as .txt." if passed_over else ""
        raise LesionError(
            f"There is no file to read in {place}.{others} Check the path; in a study it is relative to the study file."
        )
    return LocalFiles(source, texts, True, passed_over)


def _rows(file: DataFile, source: Source, is_header: IsHeader) -> Iterator[Row]:
    if file.suffix in workbooks.SUFFIXES:
        return workbooks.rows(file, source, is_header)
    if file.suffix in (".csv", ".tsv"):
        return tables.rows(file, source, is_header)
    return {".txt": _lines, ".parquet": _parquet, ".json": json_rows.document}.get(file.suffix, json_rows.lines)(file)


def _lines(file: DataFile) -> Iterator[Row]:
    label = str(file)
    for number, line in enumerate(file.lines(), 1):
        yield Row(label, number, {} if line.isspace() else {"text": line.removesuffix("\n")})


def _parquet(file: DataFile) -> Iterator[Row]:
    import pyarrow
    import pyarrow.parquet

    label, number = str(file), 0
    with file.binary() as stream:
        if not stream.seekable():
            raise LesionError(f"{file} cannot be read in place, since Parquet is read from its end. Unpack it.")
        try:
            table = pyarrow.parquet.ParquetFile(stream, buffer_size=2**20, pre_buffer=False)
            for index in range(table.num_row_groups):
                group = table.metadata.row_group(index)
                batch_rows = min(256, 1 + BATCH_BYTES * group.num_rows // (1 + group.total_byte_size))
                for batch in table.iter_batches(batch_rows, [index], use_threads=False):
                    for record in batch.to_pylist():
                        number += 1
                        yield named(label, number, record)
        except (pyarrow.ArrowException, OSError) as error:
            raise LesionError(f"{file} is not a whole Parquet file: {first_line(error)}") from error
