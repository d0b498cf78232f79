"""Markdown in which users' text stays text."""

import re
from collections.abc import Iterable, Sequence

from lesion.core.text import printable


def escaped(text: str) -> str:
    return re.sub(r"[\\`*_<>|&~$#]|\](?=[(\[:])", r"\\\g<0>", printable(" ".join(text.split())))


def markdown_table(columns: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [columns, ["---"] * len(columns), *rows]
    return "\n".join(f"| {' | '.join(map(escaped, line))} |" for line in lines)
