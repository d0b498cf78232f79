"""The stages' products, to and from the run folder."""

import json
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import pyarrow as pa

from lesion.core.experts import ExpertSet, Layout
from lesion.core.requests import Prompt, Span
from lesion.families.atlas import Atlas
from lesion.families.selector import Selector
from lesion.metrics.cases import Case
from lesion.store.files import read_document, read_table, write_table
from lesion.store.folder import RunFolder, read_arrays
from lesion.study.formats import Item
from lesion.study.schema import Study

Cases = dict[tuple[str, str], list[Case]]
"""By pass and axis."""
ITEMS = pa.schema(
    [
        *((name, pa.string()) for name in ("pass", "axis", "item", "metric", "fields", "prompt")),
        ("tokens", pa.list_(pa.list_(pa.int32()))),
        ("starts", pa.list_(pa.int32())),
        ("pieces", pa.list_(pa.string())),
        ("cut", pa.bool_()),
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
        case = Case(row["pass"], row["axis"], row["metric"], item, spans, prompt, row["pieces"], row["cut"])
        cases[row["pass"], row["axis"]].append(case)
    return dict(cases)


def layout_from(stored: dict[str, Any]) -> Layout:
    return replace(Layout(**stored), layers=tuple(stored["layers"]), hash_layers=tuple(stored["hash_layers"]))


def load_study(folder: RunFolder) -> Study:
    return Study(**read_document(folder.require(folder.run))["study"])


def load_atlas(folder: RunFolder) -> Atlas:
    measures = read_arrays(folder.require(folder.atlas))
    axes, labels = measures.pop("axes").tolist(), measures.pop("labels")
    if folder.causal.exists():
        measures["effect"] = read_arrays(folder.causal)["effect"]
    return Atlas(axes, layout_from(read_document(folder.run)["layout"]), labels, measures)


def selector_for(study: Study, critical: ExpertSet) -> Selector:
    chosen = study.families
    return Selector(chosen.method, chosen.scope, chosen.size, chosen.exclude, chosen.layers, critical)
