"""The items that each family hurts most, token by token."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from lesion.core.conditions import BASELINE
from lesion.core.requests import Floats
from lesion.report.results import Results, strongest_first
from lesion.store.tables import read_table

MOST_FAMILIES = 24
ITEMS_SHOWN, TOKENS_SHOWN, LEAD_CHARACTERS, FULL_SHADE = 3, 200, 120, 8.0


class Token(NamedTuple):
    text: str
    rise: float
    shade: float


@dataclass(frozen=True)
class Example:
    id: str
    effect: float
    lead: str
    tokens: list[Token]


@dataclass(frozen=True)
class Affected:
    family: str
    axis: str
    pass_name: str
    examples: list[Example]


def most_affected(results: Results) -> Iterator[Affected]:
    """For each of the strongest families, in its first likelihood pass."""
    rows = results.folder.scores.frame(["pass", "condition", "axis", "item", "score", "token_nll"], with_tokens=True)
    items = read_table(results.folder.items, ["pass", "axis", "item", "pieces", "fields"])
    keys = zip(*(items[column].to_pylist() for column in ("pass", "axis", "item")), strict=True)
    row_of = {key: row for row, key in enumerate(keys)}
    groups = rows.groupby(["pass", "axis", "condition"])
    for family, judged in strongest_first(results.verdict)[:MOST_FAMILIES]:
        name = next((at for at, result in judged.passes.items() if result.unit == "nats"), None)
        if name is None:
            continue
        axis = judged.passes[name].on_axis
        before, after = (
            groups.get_group((name, axis, each)).set_index("item") for each in (BASELINE.name, f"family:{family}")
        )
        examples = []
        for item, effect in (after["score"] - before["score"]).nlargest(ITEMS_SHOWN).items():
            pieces = items["pieces"][row_of[name, axis, item]].as_py()
            rises = after["token_nll"][item] - before["token_nll"][item]
            lead = _lead(json.loads(items["fields"][row_of[name, axis, item]].as_py()), "".join(pieces))
            examples.append(Example(item, effect, lead, _shaded(pieces[:TOKENS_SHOWN], rises)))
        yield Affected(family, axis, name, examples)


def _lead(fields: dict[str, str], scored: str) -> str:
    """The end of what stands before the scored text."""
    whole = f"{fields['passage']}\n\n{fields['problem']}{fields['joint']}{fields['solution']}"
    before, found, _ = whole.rpartition(scored)
    if not found:
        return ""
    return f"…{before[-LEAD_CHARACTERS:].lstrip()}" if len(before) > LEAD_CHARACTERS else before.lstrip()


def _shaded(pieces: list[str], rises: Floats) -> list[Token]:
    """Tokens that split a character are shown as one."""
    starts = [index for index, piece in enumerate(pieces) if piece or index == 0]
    totals = np.add.reduceat(rises[: len(pieces)], starts)
    return [
        Token(pieces[start], float(total), float(np.clip(total / FULL_SHADE, 0, 1)))
        for start, total in zip(starts, totals, strict=True)
    ]
