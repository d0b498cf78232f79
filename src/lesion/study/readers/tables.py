"""CSV and TSV. The header decides the separator, and whatever stands above it is a title."""

import csv
import re
from collections import deque
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

from lesion.core.errors import LesionError
from lesion.study.readers.opening import LONGEST_ROW, DataFile
from lesion.study.readers.rows import IsHeader, Row, column_name, is_blank
from lesion.study.source import Source

TITLE_ROWS = 20
NEEDLESSLY_QUOTED = re.compile(r'"[^\s",;][^",;]*(?<!\s)"')
"""A writer quotes such a cell only if it quotes them all."""
Records = Iterator[tuple[int, list[Any]]]
"""A row's number and its cells."""


def rows(file: DataFile, source: Source, is_header: IsHeader) -> Iterator[Row]:
    csv.field_size_limit(LONGEST_ROW)
    if file.suffix == ".tsv":
        quoted = _is_quoted(file, is_header) if source.quoted is None else source.quoted
        dialects = [("\t", quoted), *((separator, True) for separator in ",;|")]
    else:
        dialects = [(separator, source.quoted is not False) for separator in ",;\t|"]
    fitting, faults = [], []
    for dialect in dialects:
        try:
            if find_header(_records(file, *dialect), is_header):
                fitting.append(dialect)
        except LesionError as fault:
            faults.append(fault)
    faults = [] if fitting else faults
    for dialect in fitting:
        try:
            if len(fitting) > 1:  # a lone column shows no separator, so take the first that splits no row
                deque(_table(file, dialect, is_header), maxlen=0)
        except LesionError as fault:
            faults.append(fault)
        else:
            yield from _table(file, dialect, is_header)
            return
    if faults:
        raise faults[0]
    if first := next((line.strip() for line in file.lines() if line.strip()), None):
        raise no_header(file, source, first)


def no_header(file: DataFile, source: Source, beginning: str) -> LesionError:
    if source.named_columns:
        return LesionError(
            f"{file} has no header with an item's columns and {', '.join(map(repr, source.named_columns))}; "
            f"it begins {beginning[:100]!r}. Check the columns that the study names."
        )
    return LesionError(
        f"{file} has no header that lesion knows; it begins {beginning[:60]!r}. Call the column `text`, or name "
        f'it in the study: {{ path = "{file.name}", text = "my_column" }}.'
    )


def find_header(records: Records, is_header: IsHeader) -> list[str] | None:
    """Takes the records up to the header."""
    for cells in islice((cells for _, cells in records if cells), TITLE_ROWS):
        if is_header([column_name(str(cell)) for cell in cells]):
            return [str(cell) for cell in cells]
    return None


def under_header(label: str, cells_of_header: list[str], records: Records) -> Iterator[Row]:
    header = [column_name(cell) for cell in cells_of_header]
    while not header[-1]:
        header.pop()
    if twice := [name for name in header if name and header.count(name) > 1]:
        raise LesionError(f"{label} has two columns called {twice[0]!r}. Rename one.")
    for line, cells in records:
        if not all(map(is_blank, cells[len(header) :])):
            raise LesionError(
                f"{label}, line {line}: more cells than the header has. Quote any cell that holds the separator, "
                "or give the column a name."
            )
        if not cells:
            yield Row(label, line, {})
        elif not _repeats_header(cells, header):
            yield Row(label, line, dict(zip(header, cells + [""] * len(header), strict=False)))


def _repeats_header(cells: list[Any], header: list[str]) -> bool:
    """As in files joined end to end."""
    return len(cells) >= len(header) and all(
        isinstance(cell, str) and len(cell) < len(name) + 20 and column_name(cell.lstrip("\ufeff")) == name
        for cell, name in zip(cells, header, strict=False)
    )


def _table(file: DataFile, dialect: tuple[str, bool], is_header: IsHeader) -> Iterator[Row]:
    records = _records(file, *dialect)
    header = find_header(records, is_header) or []
    body = under_header(str(file), header, records)
    first_rows = list(islice(body, TITLE_ROWS))
    for name in (column_name(cell) for cell in header[1:] if cell.startswith(" ") and cell.strip()):
        if all(row.fields.get(name, "")[:1] in (" ", "") for row in first_rows):
            raise LesionError(
                f"{file} has a space after each separator, which would be scored as part of the text. Remove them."
            )
    return chain(first_rows, body)


def _lines(file: DataFile) -> Iterator[str]:
    """`paste` leaves the carriage returns of Windows files before its tabs, where they end no line."""
    held = ""
    for line in file.lines(newline=""):
        if held.endswith("\r") and line.startswith("\t") and file.suffix == ".tsv":
            held = held[:-1] + line
            continue
        if held:
            yield held.rstrip("\r\n") + "\n"
        held = line
    if held:
        yield held.rstrip("\r\n") + "\n"


def _records(file: DataFile, separator: str, quoted: bool) -> Records:
    reader = csv.reader(_lines(file), delimiter=separator, quotechar='"' if quoted else None, strict=True)
    line = 1
    try:
        for cells in reader:
            yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        fix = "Put a cell that holds a quote in quotes, and double the quotes inside it."
        raise LesionError(f"{file}, line {line}: broken quoting ({error}). {fix}") from error


def _is_quoted(file: DataFile, is_header: IsHeader) -> bool:
    """Spreadsheets and pandas quote a TSV's cells. Most corpora do not, and their quotation marks are text."""
    records = _records(file, "\t", quoted=False)
    header = find_header(records, is_header)
    if not header:  # it is quoted itself, or has another separator
        return True
    has_quotes = doubled = bare = ragged = False
    plain, needlessly_quoted = set(), set()  # columns
    for _, cells in records:
        ragged = ragged or len(cells) not in (0, len(header))
        for column, cell in enumerate(cells):
            if '"' not in cell:
                if cell:
                    plain.add(column)
            else:
                if NEEDLESSLY_QUOTED.fullmatch(cell):
                    needlessly_quoted.add(column)
                has_quotes, doubled = True, doubled or ('""' in cell and cell != '""')
                bare = bare or '"' in cell.strip('"').replace('""', "")  # no writer that quotes leaves one inside
    if not has_quotes:
        return True
    try:
        merge = _most_telling_merge(file, len(header))
    except LesionError:
        return ragged and not bare  # if so it is quoted and damaged, and reading it will say where
    if merge is None:
        return not bare and (doubled or ragged or not plain & needlessly_quoted)
    line, could_be_rows = merge
    for_quoted = doubled or not could_be_rows
    for_rows = bare or (len(header) > 1 and not for_quoted)
    if for_quoted == for_rows:
        raise LesionError(
            f"{file}, line {line}: a quote opens here and closes on a later line. Set `quoted = true` in the "
            "source if those lines are one cell, or `quoted = false` if every line is a row."
        )
    return for_quoted


def _most_telling_merge(file: DataFile, width: int) -> tuple[int, bool] | None:
    """Where quoting joins lines into one row, and whether all lines so joined could be rows of their own."""
    first, broken = None, None
    for line, cells in _records(file, "\t", quoted=True):  # to the end, since broken quoting settles it
        joined = "\t".join(cells)
        if "\n" in joined:
            first = first or line
            others = [each for each in joined.split("\n")[1:] if each.strip()]
            is_row = [each.count("\t") == width - 1 and not each.startswith("\t") for each in others]
            if not all(is_row) or joined.partition("\n")[0].count("\t") != width - 1 or not others:
                broken = broken or line
    return (broken or first, broken is None) if first else None
