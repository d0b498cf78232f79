"""Files and Hub data sets as numbered rows."""

import csv
import io
import json
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from lesion.core.errors import LesionError, first_line
from lesion.study.files import read_text, require_file
from lesion.study.source import Source

LARGEST_FILE = 10**9
TITLE_ROWS = 20
Row = tuple[int, dict[str, Any]]
IsHeader = Callable[[Collection[str]], bool]


def column_name(name: Any) -> str:
    return re.sub(r"[\s-]+", "_", str(name).strip().lower())


def read_file(path: Path, is_header: IsHeader) -> list[Row]:
    suffix = path.suffix.lower()
    if suffix == ".parquet":
        return _named(str(path), enumerate(_parquet(path), 1))
    if suffix not in (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".txt"):
        require_file(path, LARGEST_FILE)
        raise LesionError(f"Cannot read {path}. Save it as .jsonl, .json, .csv, .tsv, .parquet or .txt.")
    text = read_text(path, LARGEST_FILE)
    if suffix in (".csv", ".tsv"):
        return _table(path, text, "\t,;|" if suffix == ".tsv" else ",;\t|", is_header)
    if suffix == ".json":
        document = _json(path, text, 0)
        lists = (
            [each for each in document.values() if isinstance(each, list)] if isinstance(document, dict) else [document]
        )
        if len(lists) != 1 or not isinstance(lists[0], list):
            raise LesionError(f"{path} should hold one list of items.")
        return _named(str(path), enumerate(lists[0], 1))
    lines = [(number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    return _named(str(path), lines if suffix == ".txt" else ((n, _json(path, line, n - 1)) for n, line in lines))


def read_hub(source: Source, location: str) -> list[Row]:
    """Streamed, and only the first `scan` rows: a Wikipedia must never be downloaded whole."""
    import datasets

    datasets.disable_progress_bars()
    try:
        rows = datasets.load_dataset(
            location, source.config, split=source.split, revision=source.revision, streaming=True
        )
        return _named(source.label, enumerate(islice(rows, source.scan), 1))
    except LesionError:
        raise
    except Exception as error:  # datasets raises a dozen types for one wrong name
        raise LesionError(
            f"Cannot read data set {source.label} ({first_line(error)}). Check its name, config and split, "
            "and the network. "
            "If it is gated, accept its terms and run `hf auth login`. Or give a local file as `data`."
        ) from error


def _named(label: str, records: Iterable[tuple[int, Any]]) -> list[Row]:
    rows = []
    for number, record in records:
        if not isinstance(record, dict | str | None):
            raise LesionError(f'{label}, row {number}: expected an object such as {{"text": "..."}}.')
        fields = record if isinstance(record, dict) else {"text": record}
        named = {column_name(key): value for key, value in fields.items()}
        if len(named) < len(fields):
            raise LesionError(f"{label}, row {number}: two columns differ only in case or spacing. Rename one.")
        rows.append((number, named))
    return rows


def _json(path: Path, text: str, lines_before: int) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        fix = "A .jsonl file holds one object on each line, and a .json file one list."
        raise LesionError(f"{path}, line {lines_before + error.lineno}: not valid JSON ({error.msg}). {fix}") from error
    except (RecursionError, ValueError) as error:
        raise LesionError(f"{path}, line {lines_before + 1}: nested too deeply, or a number is too long.") from error


def _parquet(path: Path) -> list[dict[str, Any]]:
    import pyarrow
    import pyarrow.parquet

    require_file(path, LARGEST_FILE)
    try:
        return pyarrow.parquet.read_table(path).to_pylist()
    except (pyarrow.ArrowException, OSError) as error:
        raise LesionError(f"{path} is not a whole Parquet file: {first_line(error)}") from error


def _table(path: Path, text: str, separators: str, is_header: IsHeader) -> list[Row]:
    """The header decides the separator, and whatever stands above it is a title."""
    csv.field_size_limit(LARGEST_FILE)
    faults = []
    for separator in separators:
        records = _records(path, text, separator)
        try:
            found = (cells for _, cells in islice(records, TITLE_ROWS) if is_header([column_name(c) for c in cells]))
            if header := next(found, None):
                rows = list(_under_header(path, [column_name(cell) for cell in header], records))
                _refuse_padding(path, header, rows)
                return rows
        except LesionError as fault:
            faults.append(fault)
    if faults:
        raise faults[0]
    if text.strip():
        raise LesionError(
            f"{path} has no header that lesion knows; it begins {text.strip()[:60]!r}. Call the column `text`, or name "
            f'it in the study: {{ path = "{path.name}", text = "my_column" }}.'
        )
    return []


def _refuse_padding(path: Path, header: list[str], rows: list[Row]) -> None:
    for name in (column_name(cell) for cell in header[1:] if cell.startswith(" ") and cell.strip()):
        if all(row[name][:1] in (" ", "") for _, row in rows):
            raise LesionError(
                f"{path} has a space after each separator, which would be scored as part of the text. Remove them."
            )


def _records(path: Path, text: str, separator: str) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(text), delimiter=separator, strict=True)
    line = 1
    try:
        for cells in reader:
            if cells:
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        fix = "Put a cell that holds a quote in quotes, and double the quotes inside it."
        raise LesionError(f"{path}, line {line}: broken quoting ({error}). {fix}") from error


def _under_header(path: Path, header: list[str], records: Iterator[tuple[int, list[str]]]) -> Iterator[Row]:
    while not header[-1]:
        header.pop()
    if twice := [name for name in header if name and header.count(name) > 1]:
        raise LesionError(f"{path} has two columns called {twice[0]!r}. Rename one.")
    for line, cells in records:
        if any(cell.strip() for cell in cells[len(header) :]):
            raise LesionError(
                f"{path}, line {line}: more cells than the header has. Quote any cell that holds the separator."
            )
        if [column_name(cell) for cell in cells[: len(header)]] != header:  # files joined end to end repeat it
            yield line, dict(zip(header, cells + [""] * len(header), strict=False))
