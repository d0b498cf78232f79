"""A source as items, in a seeded order."""

import re
from collections import Counter
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from typing import Any

from lesion.core.errors import LesionError, suggest
from lesion.core.hashing import digest, seed_for
from lesion.study import identity
from lesion.study.formats import Item
from lesion.study.readers.hub import HubSet, open_hub
from lesion.study.readers.local import LocalFiles, find_files
from lesion.study.readers.rows import Row, column_name
from lesion.study.reading import choose_reading, is_header, listed
from lesion.study.scanning import Counts, Kept, Numbering, Room, Scan, Selection, as_label
from lesion.study.schema import Study
from lesion.study.section import FEWEST_ITEMS
from lesion.study.source import Source

FIRST_ROWS = 50
"""Enough to tell how to read the rest."""
MOST_BLANK_ROWS = 10**5
MOST_SHOWN = 12
AS_DOCUMENTS = "Read as documents, cut at paragraphs and grouped by document."
DECIMAL = re.compile(r"\d+\.\d*[1-9]\d*")


@dataclass(frozen=True)
class Pool:
    label: str
    items: list[Item]
    """Of a large source, only those that come early in the study's orders."""
    empty: int
    repeated: int
    corpus: str
    """A hash of the contents: two passes use one corpus if they share it."""
    read_as: str = ""
    commit: str | None = None
    size: int | None = None
    """About how many items the source has, if all of it was read."""
    has_ids: bool = False
    is_whole: bool = True
    counts: Counts = field(default_factory=Counts)

    def shuffled(self, *purpose: Any) -> list[Item]:
        """Ordered by a hash of the id, so that parallel corpora give the same passages in every language."""
        salt = seed_for(*purpose)
        return sorted(self.items, key=lambda item: seed_for(salt, item.id))


def open_source(study: Study, source: Source) -> LocalFiles | HubSet:
    if source.path is not None:
        return find_files(source, study.locate(""), study.locate(source.path))
    return open_hub(source, study.locate(source.hub or ""))


def read_pool(study: Study, source: Source, room: Room | None = None, numbering: Numbering = "items") -> Pool:
    opened, room = open_source(study, source), room or Room()
    scan, selection = _scan(opened, source, room, numbering)
    if scan.id_columns and not identity.tell_rows_apart(list(scan.kept.values())):
        scan, selection = _scan(opened, source, room, numbering, use_ids=False)
    kept, counts, columns = list(scan.kept.values()), scan.counts, list(selection.columns)
    distinct: dict[str, tuple[Item, Kept]] = {}
    built = list(zip(scan.reading.items(source, [each.row for each in kept]), kept, strict=True))
    filled = [(item, row) for item, row in built if item.problem or item.passage or item.messages]
    for item, row in filled:
        distinct.setdefault(repr((item.question, item.solution, item.options)), (item, row))
    items, rows = [item for item, _ in distinct.values()], [row for _, row in distinct.values()]
    identity.assign_ids(items, rows)
    grouped_by = identity.assign_groups(items, rows, source, columns, scan.reading.columns.get("context"))
    if opened.are_documents and grouped_by == "group":
        notes = [AS_DOCUMENTS]
    else:
        axes = {as_label(axis) for members in study.domains.values() for axis in members}
        notes = _notes(scan, selection, items, grouped_by, axes)
    size = len(items) if scan.is_whole else counts.items - counts.repeated - counts.other_script
    return Pool(
        label=source.label,
        items=items,
        empty=counts.empty + len(built) - len(filled),
        repeated=counts.repeated + len(filled) - len(items),
        corpus=digest(sorted(distinct)),
        read_as=" ".join([*notes, *opened.notes()]),
        commit=opened.commit,
        size=None if opened.partial else size,
        has_ids=bool(scan.id_columns),
        is_whole=scan.is_whole,
        counts=counts,
    )


def _scan(
    opened: LocalFiles | HubSet,
    source: Source,
    room: Room,
    numbering: Numbering,
    use_ids: bool = True,
    known_columns: list[str] | None = None,
) -> tuple[Scan, Selection]:
    """The first rows decide the reading. If later ones bring columns that change it, the source is read again."""
    selection = Selection(source)
    rows = iter(selection.rows(opened.rows(partial(is_header, source))))
    first_rows: list[Row] = []
    for row in rows:
        first_rows.append(row)
        if selection.chosen == FIRST_ROWS or len(first_rows) == MOST_BLANK_ROWS:
            break
    if not selection.seen:
        raise LesionError(f"{source.label} is empty. An axis needs at least {FEWEST_ITEMS} items.")
    filled = [row for row in first_rows if row.fields]
    columns = known_columns or list(dict.fromkeys([*selection.columns, *_columns_to_come(selection, source)]))
    reading, ids = choose_reading(source, columns, filled), identity.id_columns(source, columns)
    if not selection.chosen:
        raise _none_chosen(source, selection)
    decimal_ids = any(DECIMAL.fullmatch(str(row.fields.get(column))) for row in filled for column in ids)
    scan = Scan(source, reading, ids if use_ids else [], numbering, room, decimal_ids)
    scan.take(chain(first_rows, rows))
    columns = list(selection.columns)
    if (choose_reading(source, columns, filled), identity.id_columns(source, columns)) != (reading, ids):
        return _scan(opened, source, room, numbering, use_ids, columns)
    return scan, selection


def _columns_to_come(selection: Selection, source: Source) -> list[str]:
    """Named columns that the rows still to come may have."""
    optional = [name for name in (source.id, source.group, source.completion, source.answer, source.context) if name]
    return [column_name(name) for name in optional] if selection.chosen == FIRST_ROWS else []


def _none_chosen(source: Source, selection: Selection) -> LesionError:
    column, wanted = [(name, values) for name, values in source.where.items() if column_name(name) in selection.others][
        -1
    ]
    found = [value for value, _ in selection.others[column_name(column)].most_common(MOST_SHOWN)]
    return LesionError(
        f"{source.label} has no row whose `{column}` is {' or '.join(map(repr, wanted))}. {suggest(wanted[0], found)}"
    )


def _notes(scan: Scan, selection: Selection, items: list[Item], grouped_by: str, axes: set[str]) -> list[str]:
    source, notes = scan.source, [scan.reading.described()]
    turn_keys = {
        key: None for item in items for turn in item.messages for key in turn if key not in ("role", "content")
    }
    if turn_keys:
        notes.append(f"Left to the chat template: the turns' {listed(list(turn_keys))}.")
    for column, values in source.where.items():
        is_axis = column == source.axis
        notes.append(f"Axes from `{column}`." if is_axis else f"Only rows whose `{column}` is {' or '.join(values)}.")
        others = selection.others.get(column_name(column), Counter()).most_common()
        strays = [
            f"{value or 'blank'} ({count:,})" for value, count in others if not (is_axis and as_label(value) in axes)
        ]
        if strays:
            more = ", …" if len(strays) > MOST_SHOWN else ""
            notes.append(f"Rows not used: {', '.join(strays[:MOST_SHOWN])}{more}.")
    if scan.counts.other_script:
        notes.append(f"Rows not in the script {source.script}: {scan.counts.other_script:,}.")
    ids = f"Ids from {listed(scan.id_columns)}" if scan.id_columns else "Numbered in order"
    groups = {"": "", "ids": ", grouped by the article in the id"}.get(grouped_by, f", grouped by `{grouped_by}`")
    notes.append(f"{ids}{groups}.")
    used = {*scan.reading.used, *scan.id_columns, grouped_by or None, *map(column_name, source.where)}
    used |= {column.partition(".")[0] for column in scan.reading.used}
    if unused := [column for column in selection.columns if column not in used]:
        notes.append(f"Not used: {listed(unused)}.")
    return notes
