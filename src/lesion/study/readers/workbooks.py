"""Excel and OpenDocument workbooks."""

import io
import zipfile
from collections.abc import Iterator
from typing import Any

from lesion.core.errors import LesionError, first_line, suggest
from lesion.core.sizes import show_bytes
from lesion.study.readers.opening import DataFile
from lesion.study.readers.rows import IsHeader, Row, column_name, is_blank
from lesion.study.readers.tables import Records, find_header, no_header, under_header
from lesion.study.source import Source

SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
LARGEST_WORKBOOK = 200 * 10**6
"""Unpacked. A sheet is read whole."""


def rows(file: DataFile, source: Source, is_header: IsHeader) -> Iterator[Row]:
    import python_calamine as calamine

    try:
        book = calamine.CalamineWorkbook.from_filelike(_contents(file))
        names = [each.name for each in book.sheets_metadata if each.visible == calamine.SheetVisibleEnum.Visible]
        if source.sheet:
            names = [name for name in book.sheet_names if column_name(name) == column_name(source.sheet)]
            if not names:
                raise LesionError(f"{file} has no sheet {source.sheet!r}. {suggest(source.sheet, book.sheet_names)}")
        sheets = {name: book.get_sheet_by_name(name, load_merged_cells=False) for name in names}
    except calamine.CalamineError as error:
        raise LesionError(f"{file} is not a whole workbook ({first_line(error)}). Save it again, or as CSV.") from error
    fitting = [name for name, sheet in sheets.items() if find_header(_records(sheet), is_header)]
    if len(fitting) > 1:
        raise LesionError(
            f"{file} has items on the sheets {', '.join(map(repr, fitting))}. "
            f'Choose one with sheet = "{fitting[0]}" in the source, or sheet = "{{axis}}".'
        )
    if fitting:
        records = _records(sheets[fitting[0]])
        yield from under_header(str(file), find_header(records, is_header) or [], records)
    elif first := next((cells for sheet in sheets.values() for _, cells in _records(sheet) if cells), None):
        raise no_header(file, source, ", ".join(map(str, first)))


def _contents(file: DataFile) -> io.BytesIO:
    with file.binary() as stream:
        contents = io.BytesIO(stream.read(LARGEST_WORKBOOK + 1))
        size = len(contents.getbuffer())
        if zipfile.is_zipfile(contents):
            size = max(size, sum(each.file_size for each in zipfile.ZipFile(contents).infolist()))
    if size > LARGEST_WORKBOOK:
        raise LesionError(f"{file} unpacks to more than the limit of {show_bytes(LARGEST_WORKBOOK)}. Save it as CSV.")
    contents.seek(0)
    return contents


def _records(sheet: Any) -> Records:
    for number, cells in enumerate(sheet.iter_rows() if sheet.end else (), 1):
        yield number, [] if all(map(is_blank, cells)) else [_as_shown(cell) for cell in cells]


def _as_shown(cell: Any) -> Any:
    """A workbook holds every number as a float, and a line break as its system does."""
    if isinstance(cell, float):
        return f"{cell:.15g}"
    return cell.replace("\r\n", "\n") if isinstance(cell, str) else cell
