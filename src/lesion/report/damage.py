"""The items that each family hurts most, token by token."""

import json
from collections.abc import Iterator
from typing import Any

import numpy as np

from lesion.core.conditions import BASELINE
from lesion.report.results import Results
from lesion.store.files import read_table

ITEMS_SHOWN, TOKENS_SHOWN, LEAD_CHARACTERS, FULL_SHADE = 3, 200, 120, 8.0


def most_affected(results: Results) -> Iterator[dict[str, Any]]:
    places = {
        axis: name
        for axis, family in results.verdict["families"].items()
        for name, result in reversed(family["passes"].items())
        if result["unit"] == "nats"
    }
    rows = results.folder.scores.frame(["pass", "condition", "axis", "item", "score", "token_nll"], with_tokens=True)
    items = read_table(results.folder.items, ["pass", "axis", "item", "pieces", "fields"])
    keys = zip(*(items[column].to_pylist() for column in ("pass", "axis", "item")), strict=True)
    row_of = {key: row for row, key in enumerate(keys)}
    groups = rows.groupby(["pass", "axis", "condition"])
    for axis, name in places.items():
        before, after = (
            groups.get_group((name, axis, each)).set_index("item") for each in (BASELINE.name, f"family:{axis}")
        )
        shown = []
        for item, effect in (after["score"] - before["score"]).nlargest(ITEMS_SHOWN).items():
            pieces = items["pieces"][row_of[name, axis, item]].as_py()
            rises = after["token_nll"][item] - before["token_nll"][item]
            lead = _lead(json.loads(items["fields"][row_of[name, axis, item]].as_py()), "".join(pieces))
            shown.append({"id": item, "effect": effect, "lead": lead, "tokens": _shaded(pieces[:TOKENS_SHOWN], rises)})
        yield {"axis": axis, "pass": name, "examples": shown}


def _lead(fields: dict[str, str], scored: str) -> str:
    """The end of what stands before the scored text."""
    before, found, _ = f"{fields['passage']}\n\n{fields['problem']}{fields['joint']}{fields['solution']}".rpartition(
        scored
    )
    return "…" * (len(before) > LEAD_CHARACTERS) + before[-LEAD_CHARACTERS:].lstrip() if found else ""


def _shaded(pieces: list[str], rises: Any) -> list[tuple[str, float, float]]:
    """Text, rise in nats and shade. Tokens that split a character are shown as one."""
    starts = [index for index, piece in enumerate(pieces) if piece or index == 0]
    totals = np.add.reduceat(rises[: len(pieces)], starts)
    return [
        (pieces[start], float(total), float(np.clip(total / FULL_SHADE, 0, 1)))
        for start, total in zip(starts, totals, strict=True)
    ]
