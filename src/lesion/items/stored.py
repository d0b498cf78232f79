"""A run's items, to and from its folder."""

import json
from collections import defaultdict
from collections.abc import Iterable

import pyarrow as pa

from lesion.core.requests import Prompt, Span
from lesion.metrics.cases import Case
from lesion.store.folder import RunFolder
from lesion.store.tables import read_table, write_table
from lesion.study.formats import Item

Cases = dict[tuple[str, str], list[Case]]
"""By pass and axis."""
ITEMS = pa.schema(
    [
        *((name, pa.string()) for name in ("pass", "axis", "item", "metric", "fields", "prompt")),
        ("tokens", pa.list_(pa.list_(pa.int32()))),
        ("starts", pa.list_(pa.int32())),
        ("pieces", pa.list_(pa.string())),
        ("cut", pa.bool_()),
        ("skipped", pa.list_(pa.int32())),
    ]
)


def save_cases(folder: RunFolder, cases: Iterable[Case]) -> None:
    rows = [
        {
            "pass": case.pass_name,
            "axis": case.axis,
            "item": case.item.id,
            "metric": case.metric,
            "fields": json.dumps(vars(case.item), default=str),
            "prompt": case.prompt and json.dumps(vars(case.prompt)),
            "tokens": [span.tokens for span in case.spans],
            "starts": [span.start for span in case.spans],
            "pieces": case.pieces,
            "cut": case.cut,
            "skipped": case.skipped,
        }
        for case in cases
    ]
    write_table(folder.items, pa.Table.from_pylist(rows, ITEMS))


def load_cases(folder: RunFolder) -> Cases:
    cases: Cases = defaultdict(list)
    for row in read_table(folder.require(folder.items)).to_pylist():
        spans = [Span(tuple(tokens), start) for tokens, start in zip(row["tokens"], row["starts"], strict=True)]
        asked = json.loads(row["prompt"] or "null")
        prompt = asked and Prompt(**asked | {"tokens": tuple(asked["tokens"]), "stop": tuple(asked["stop"])})
        item = Item(**json.loads(row["fields"]))
        scored = (row["pieces"], row["cut"], row.get("skipped", []))
        case = Case(row["pass"], row["axis"], row["metric"], item, spans, prompt, *scored)
        cases[row["pass"], row["axis"]].append(case)
    return dict(cases)


def load_items(folder: RunFolder) -> dict[tuple[str, str], list[Item]]:
    """As `load_cases`, without the tokens."""
    items = defaultdict(list)
    for row in read_table(folder.require(folder.items), ["pass", "axis", "fields"]).to_pylist():
        items[row["pass"], row["axis"]].append(Item(**json.loads(row["fields"])))
    return dict(items)
