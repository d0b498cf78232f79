"""Items' ids, which line up a parallel corpus, and their groups, which are resampled together."""

import re
from collections import Counter

from lesion.core.hashing import seed_for
from lesion.study.formats import Item
from lesion.study.readers.rows import column_name, is_blank
from lesion.study.scanning import Kept
from lesion.study.section import FEWEST_ITEMS
from lesion.study.source import Source

ID_COLUMNS = (["id"], ["task_id"], ["unique_id"], ["question_id"], ["link", "question_number"])
GROUP_COLUMNS = ("group", "title", "link", "article", "flores_passage", "context")
ARTICLE_IN_ID = re.compile(r"(.+):\d+-\d+|(\d+)-\d+")
"""`article:first-last` sentences, or `article-paragraph`."""


def id_columns(source: Source, columns: list[str]) -> list[str]:
    if source.id:
        return [column_name(source.id)]
    return next((names for names in ID_COLUMNS if set(names) <= set(columns)), [])


def tell_rows_apart(rows: list[Kept]) -> bool:
    """A few missing or doubled ids are slips. If half are, the column means something else."""
    return 2 * len({row.id for row in rows} - {""}) > len(rows)


def assign_ids(items: list[Item], rows: list[Kept]) -> None:
    has_ids = any(row.id for row in rows)
    given, uses = {row.id for row in rows}, Counter[str]()
    for item, row in zip(items, rows, strict=True):
        uses[row.id] += 1
        if not has_ids:
            item.id = str(row.position)
        elif row.id and uses[row.id] == 1:
            item.id = row.id
        else:
            item.id = f"{row.id} ({uses[row.id]})" if row.id else f"row {row.position}"
            while item.id in given:
                item.id += "'"


def assign_groups(items: list[Item], rows: list[Kept], source: Source, columns: list[str], passage: str | None) -> str:
    """Returns the column that was used, `ids` or nothing. Questions on one `passage` belong together."""
    usual = next((name for name in (*GROUP_COLUMNS, passage) if name in columns), None)
    column = "" if source.group is False else column_name(source.group or usual or "")
    cells = [item.row.get(column) if column else None for item in items]
    groups = ["" if is_blank(cell) else str(cell).strip() for cell in cells]
    basis = column if any(groups) else ""
    if source.group is None and not basis:
        articles = [found[1] or found[2] if (found := ARTICLE_IN_ID.fullmatch(row.id)) else "" for row in rows]
        if 2 * sum(map(bool, articles)) > len(items) and len(set(articles) - {""}) >= FEWEST_ITEMS:
            groups, basis = articles, "ids"
    for item, group in zip(items, groups, strict=True):
        item.group = f"{seed_for(group):x}" if group else f"item {item.id}"
    return basis
