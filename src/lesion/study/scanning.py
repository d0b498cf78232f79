"""One pass over a source's rows, which keeps only those that a sample could take."""

import hashlib
import json
import re
import sys
import unicodedata
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, Literal, NamedTuple

from lesion.core.errors import LesionError
from lesion.core.hashing import seed_for
from lesion.core.languages import in_script
from lesion.study.readers.rows import Fields, Row, column_name, is_blank
from lesion.study.reading import Reading
from lesion.study.source import Source

Numbering = Literal["items", "rows", "distinct"]
"""What counts towards the number of a row that has no id: the items, blank rows too, or only items that are new."""
RANKS = 2**56
ROW_BYTES = 2000
"""What a row and its item take beside their text."""
MOST_NAMES = 2000
WHOLE_FLOAT = re.compile(r"\d+\.0")


@dataclass(frozen=True)
class Room:
    """What to keep of a large source: the rows that come first in the orders that will be drawn from."""

    orders: tuple[tuple[int, bool], ...] = ((0, False),)
    """Each a seed, and whether it is the atlas's."""
    from_the_end: bool = False
    """Few-shot examples are taken there."""
    fewest_rows: int = 1000
    size: int = 64 * 10**6
    longest_text: int | None = None
    """Where a plain text may be cut, because no more of it can be scored."""


class Kept(NamedTuple):
    row: Row
    position: int
    id: str
    """As the source gives it, if it does."""
    rank: int
    size: int


@dataclass
class Counts:
    items: int = 0
    """Rows that are not empty."""
    rows: int = 0
    last_item: int = 0
    """Its number among all rows."""
    gaps: int = 0
    """A hash of where the empty rows stand between items."""
    empty: int = 0
    repeated: int = 0
    other_script: int = 0


@dataclass
class Scan:
    source: Source
    reading: Reading
    id_columns: list[str]
    numbering: Numbering
    room: Room
    decimal_ids: bool
    """Beside `7.1`, the id `7.0` is no whole number."""
    kept: dict[bytes, Kept] = field(default_factory=dict)
    """By a hash of the contents, in the source's order."""
    counts: Counts = field(default_factory=Counts)
    threshold: int = RANKS
    """Only rows of a lower rank are kept."""
    size: int = 0

    def __post_init__(self) -> None:
        self._salts = [f"[{seed_for(*order)}, " for order in self.room.orders]

    @property
    def is_whole(self) -> bool:
        return self.threshold == RANKS

    def take(self, rows: Iterable[Row]) -> None:
        counts, essential, script = self.counts, self.reading.essential, self.source.script
        for row in rows:
            counts.rows += 1
            if is_blank(row.fields.get(essential)):
                if essential not in row.fields and not all(map(is_blank, row.fields.values())):
                    raise LesionError(f"{row.place}: there is no `{essential}`, which other rows have. Add it.")
                counts.empty += bool(row.fields)
                continue
            if counts.last_item + 1 < counts.rows:
                counts.gaps = hash((counts.gaps, counts.last_item, counts.rows))
            counts.items, counts.last_item = counts.items + 1, counts.rows
            if script and not in_script(str(row.fields[essential]), script):
                counts.other_script += 1
            else:
                self._offer(row)

    def _offer(self, row: Row) -> None:
        position, own = self._position(), self._id(row)
        rank = self._rank(own or str(position))
        if rank >= self.threshold:
            return
        column, longest = self.reading.columns.get("text"), self.room.longest_text
        if column and longest and isinstance(row.fields[column], str):
            row = row._replace(fields=row.fields | {column: row.fields[column][:longest]})
        contents = ascii([row.fields.get(column) for column in self.reading.used])
        key = hashlib.sha256(contents.encode()).digest()
        if key in self.kept:
            self.counts.repeated += 1
            return
        self.kept[key] = Kept(row, position, own, rank, ROW_BYTES + 2 * sum(map(_size, row.fields.values())))
        self.size += self.kept[key].size
        if self.size > self.room.size and len(self.kept) > 1.5 * self.room.fewest_rows:
            self._thin()

    def _id(self, row: Row) -> str:
        cells = [row.fields.get(column) for column in self.id_columns]
        if any(map(is_blank, cells)):
            return ""
        joined = "#".join(str(cell).strip() if self.decimal_ids else as_key(cell) for cell in cells)
        return joined.encode(errors="backslashreplace").decode()  # half a surrogate pair could not be stored

    def _position(self) -> int:
        if self.numbering == "rows":
            return self.counts.rows
        return self.counts.items - (self.counts.repeated if self.numbering == "distinct" else 0)

    def _rank(self, item_id: str) -> int:
        """The item's best place in any order. `seed_for(salt, id)` is spelled out, for speed."""
        ending = f"{json.dumps(item_id)}]"
        places = [int.from_bytes(hashlib.sha256((salt + ending).encode()).digest()[:7]) for salt in self._salts]
        return min(min(places), RANKS - 1 - max(places)) if self.room.from_the_end else min(places)

    def _thin(self) -> None:
        best = sorted(self.kept, key=lambda key: self.kept[key].rank)
        staying = len(best) * 2 // 3
        self.threshold = self.kept[best[staying]].rank
        for key in best[staying:]:
            self.size -= self.kept.pop(key).size


def _size(value: Any) -> int:
    return sys.getsizeof(value) if isinstance(value, str) else 4 * len(repr(value))


def as_key(value: Any) -> str:
    """pandas writes whole numbers as `7.0` once a column has a gap."""
    if is_blank(value):
        return ""
    text = str(value).strip()
    return text[:-2] if WHOLE_FLOAT.fullmatch(text) else text


def _lift(fields: Fields, name: str) -> None:
    """Make a column of a key inside one, such as WMT's `translation.en`."""
    value: Any = fields
    for step in name.split("."):
        inner = {column_name(key): each for key, each in value.items()} if isinstance(value, dict) else {}
        if step not in inner:
            return
        value = inner[step]
    fields.setdefault(name, value)


@lru_cache(maxsize=4096)
def as_label(value: str) -> str:
    """As typed by hand: in any case or width, perhaps with a full stop."""
    return unicodedata.normalize("NFKC", value).casefold().removesuffix(".")


@dataclass
class Selection:
    """The rows that `axis` and `where` choose. It also learns the source's columns."""

    source: Source
    columns: dict[str, None] = field(default_factory=dict)
    seen: int = 0
    chosen: int = 0
    others: dict[str, Counter[str]] = field(default_factory=dict)
    """By column, the values that were not chosen."""

    def rows(self, rows: Iterable[Row]) -> Iterable[Row]:
        wanted = {
            column_name(column): {as_label(as_key(value)) for value in values}
            for column, values in self.source.where.items()
        }
        dotted = [column_name(name) for name in self.source.named_columns if "." in name]
        for row in rows:
            for name in dotted:
                _lift(row.fields, name)
            if not all(map(is_blank, row.fields.values())):
                self.seen += 1
                if len(self.columns) < MOST_NAMES:
                    self.columns.update(dict.fromkeys(row.fields))
                if wanted and not self._chooses(row, wanted):
                    continue
                self.chosen += 1
            elif wanted:
                continue
            yield row

    def _chooses(self, row: Row, wanted: dict[str, set[str]]) -> bool:
        for column, values in wanted.items():
            value = as_key(row.fields.get(column))
            if as_label(value) not in values:
                others = self.others.setdefault(column, Counter())
                if value[:60] in others or len(others) < MOST_NAMES:
                    others[value[:60]] += 1
                return False
        return True
