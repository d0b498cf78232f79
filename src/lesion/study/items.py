"""A source as items, in a seeded order."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from lesion.core.errors import LesionError, first_line, suggest
from lesion.core.hashing import digest, seed_for
from lesion.study.formats import FORMATS, Item, format_of
from lesion.study.readers import Row, column_name, read_file, read_hub
from lesion.study.schema import Study
from lesion.study.section import FEWEST_ITEMS
from lesion.study.source import Source

ID_COLUMNS = ("id", "task_id", "unique_id", "question_id")
GROUP_COLUMNS = ("group", "title", "link", "article", "flores_passage", "context")
ARTICLE_IN_ID = re.compile(r"(.+):\d+-\d+|(\d+)-\d+")
"""`article:first-last` sentences, or `article-paragraph`."""


@dataclass(frozen=True)
class Pool:
    label: str
    items: list[Item]
    empty: int
    repeated: int
    corpus: str
    """A hash of the contents: two passes use one corpus if they share it."""
    read_as: str = ""
    commit: str | None = None

    def shuffled(self, *purpose: Any) -> list[Item]:
        """Ordered by a hash of the id, so that parallel corpora give the same passages in every language."""
        salt = seed_for(*purpose)
        return sorted(self.items, key=lambda item: seed_for(salt, item.id))


def read_pool(study: Study, source: Source) -> Pool:
    renames = {
        role: column_name(column)
        for role in ("text", "prompt", "completion", "answer")
        if (column := getattr(source, role))
    }

    def is_header(columns: Collection[str]) -> bool:
        return set(renames.values()) <= set(columns) if renames else format_of(columns) is not None

    if source.path is not None:
        rows = read_file(study.locate(source.path), is_header)
    else:
        folder = study.locate(source.hub or "")
        rows = read_hub(source, str(folder) if folder.is_dir() else source.hub or "")
    filled = [(number, row) for number, row in rows if not all(map(_is_blank, row.values()))]
    if not filled:
        raise LesionError(f"{source.label} is empty. An axis needs at least {FEWEST_ITEMS} items.")
    columns = list(dict.fromkeys(name for _, row in filled for name in row))
    for column in [*renames.values(), *(column_name(name) for name in (source.id, source.group) if name)]:
        if column not in columns:
            raise LesionError(f"{source.label} has no column {column!r}. {suggest(column, columns)}")
    items = _items(source.label, filled, columns, renames)
    _identify(items, source, columns)
    distinct: dict[str, Item] = {}
    for item in items:
        distinct.setdefault(repr((item.question, item.solution, item.options)), item)
    return Pool(
        source.label,
        list(distinct.values()),
        len(rows) - len(items),
        len(items) - len(distinct),
        digest(sorted(distinct)),
    )


def _is_blank(value: Any) -> bool:
    return value is None or value != value or (isinstance(value, str) and not value.strip())


def _items(label: str, rows: list[Row], columns: list[str], renames: dict[str, str]) -> list[Item]:
    present = ["text"] if "text" in renames else ["prompt"] if "prompt" in renames else [*columns, *renames]
    needed = format_of(present)
    if needed is None:
        raise LesionError(
            f"{label} has the columns {', '.join(columns[:12])}, and none that lesion knows. Call one `text`, "
            "or name it "
            'in the study: { path = "...", text = "my_column" }.'
        )
    items = []
    for number, row in rows:
        fields = row | {role: row.get(column) for role, column in renames.items()}
        if needed[0] not in fields:
            raise LesionError(f"{label}, row {number}: there is no `{needed[0]}`, which other rows have. Add it.")
        if _is_blank(fields[needed[0]]):
            continue
        try:
            items.append(FORMATS[needed](fields))
        except (ValueError, LookupError, TypeError, RecursionError) as error:
            raise LesionError(f"{label}, row {number}: {first_line(error)}. Mend or remove the row.") from error
        items[-1].row = row
    return items


def _identify(items: list[Item], source: Source, columns: list[str]) -> None:
    def values(named: str | None, usual: tuple[str, ...]) -> list[str]:
        column = column_name(named) if named else next((name for name in usual if name in columns), "")
        return [
            "" if _is_blank(item.row.get(column)) or not column else str(item.row[column]).strip() for item in items
        ]

    ids = values(source.id, ID_COLUMNS)
    if not all(ids) or len(set(ids)) < len(ids):
        ids = [str(number) for number in range(1, len(items) + 1)]
    groups = [""] * len(items) if source.group is False else values(source.group, GROUP_COLUMNS)
    if source.group is None and not any(groups):
        articles = [found[1] or found[2] if (found := ARTICLE_IN_ID.fullmatch(each)) else "" for each in ids]
        groups = articles if all(articles) and len(set(articles)) >= FEWEST_ITEMS else groups
    for item, own, group in zip(items, ids, groups, strict=True):
        item.id, item.group = own, f"{seed_for(group):x}" if group else f"item {own}"
