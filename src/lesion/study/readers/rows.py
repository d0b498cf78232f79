"""What every reader gives."""

import re
from collections.abc import Callable, Collection
from functools import lru_cache
from typing import Any, NamedTuple

from lesion.core.errors import LesionError

Fields = dict[str, Any]
IsHeader = Callable[[Collection[str]], bool]


class Row(NamedTuple):
    file: str
    number: int
    fields: Fields
    """By column name. Empty for a blank line, which may hold the place of a missing translation."""

    @property
    def place(self) -> str:
        return f"{self.file}, row {self.number}"


@lru_cache(maxsize=4096)
def column_name(name: str) -> str:
    return re.sub(r"[\s-]+", "_", name.strip().lower())


def is_blank(value: Any) -> bool:
    return value is None or value != value or (isinstance(value, str) and (not value or value.isspace()))


def named(file: str, number: int, record: Any) -> Row:
    """A JSON value, or a row of a data set. A bare string is a text, and a bare list of objects a conversation."""
    if isinstance(record, list) and record and isinstance(record[0], dict) and "role" in record[0]:
        return Row(file, number, {"messages": record})
    if not isinstance(record, dict | str | None):
        raise LesionError(f'{file}, row {number}: expected an object such as {{"text": "..."}}.')
    given = record if isinstance(record, dict) else {"text": record}
    fields = {column_name(key): value for key, value in given.items()}
    if len(fields) < len(given):
        raise LesionError(f"{file}, row {number}: two columns differ only in case or spacing. Rename one.")
    return Row(file, number, fields or {"text": None})
