"""What the page's explorer is given. A axes, L layers, E experts; a cell is row x E + expert."""

from base64 import b64encode
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lesion.core.experts import ExpertSet, Layout, pairs
from lesion.core.requests import Floats
from lesion.records.base import Record
from lesion.records.cards import Card, SampleText
from lesion.report.results import Results
from lesion.store.cards import RoutingSample, read_sample
from lesion.store.tables import read_table
from lesion.study.section import ATLAS

MOST_BYTES = 4_500_000
"""Of arrays, before base64. With very many axes, the sample of texts gives way."""
MODULES = ("robust", "modular", "specific")


class Family(Record):
    name: str
    verdict: str
    is_module: bool
    cells: list[int]


class Ablated(Record):
    """An expert that was ablated alone."""

    cell: int
    effects: list[float | None]
    """[A]"""
    card: int | None = None
    """Its place among the page's cards. Without one, the effects are from the critical screen."""


class Texts(Record):
    texts: list[SampleText]
    experts: str
    """[L, token, k], in one byte each if E is under 256, and else in two."""
    shares: str
    """[L, token, k], in 255ths."""
    first: str
    """[L, E]: the mean weight at a text's first token."""
    later: str


class Explorer(Record):
    """Arrays are base64 of little-endian float16, unless they say otherwise."""

    layers: list[int]
    experts: int
    active: int
    axes: list[str]
    rate: str
    """[A, L, E]"""
    effect: str | None
    """[A, L, E]: the causal atlas."""
    effect_is_exact: bool
    ablated: list[Ablated]
    output: str
    """[L, E]: the largest output, over that of the layer's median used expert."""
    families: list[Family]
    critical: list[int]
    sample: Texts | None


def explorer(results: Results, cards: Sequence[Card]) -> Explorer:
    atlas, registration, layout = results.atlas, results.registration, results.atlas.layout
    tokens = _atlas_tokens(results)
    rate = atlas.total("counts") / np.array([tokens[axis] for axis in atlas.axes])[:, None, None]
    effect = atlas.effect if "effect" in atlas.measures else None
    room = MOST_BYTES - 2 * rate.size * (1 if effect is None else 2)
    sample = read_sample(results.folder)
    return Explorer(
        layers=list(layout.layers),
        experts=layout.experts,
        active=layout.active,
        axes=atlas.axes,
        rate=_halves(rate),
        effect=None if effect is None else _halves(effect),
        effect_is_exact=bool(registration.causal and registration.causal.estimate == "exact"),
        ablated=list({each.cell: each for each in _ablated(results, cards)}.values()),
        output=_halves(_relative(atlas.measures["peak"].max(0))),
        families=[
            Family(
                name=name,
                verdict=family.verdict.replace("_", " "),
                is_module=family.verdict in MODULES,
                cells=_cells(layout, registration.families[name]),
            )
            for name, family in results.verdict.families.items()
        ],
        critical=_cells(layout, registration.critical),
        sample=_texts(sample, layout, room) if sample else None,
    )


def _atlas_tokens(results: Results) -> Counter[str]:
    items, tokens = read_table(results.folder.items, ["pass", "axis", "tokens"]), Counter[str]()
    for name, axis, spans in zip(items["pass"].to_pylist(), items["axis"].to_pylist(), items["tokens"], strict=True):
        if name == ATLAS:
            tokens[axis] += len(spans[0])
    return tokens


def _cells(layout: Layout, experts: ExpertSet) -> list[int]:
    return [layout.layers.index(layer) * layout.experts + expert for layer, expert in sorted(pairs(experts))]


def _ablated(results: Results, cards: Sequence[Card]) -> Iterator[Ablated]:
    """Cards come last, since they are measured on more text than the screen."""
    axes, layout = results.atlas.axes, results.atlas.layout
    for each in results.registration.critical_candidates:
        (cell,) = _cells(layout, {each.layer: [each.expert]})
        yield Ablated(cell=cell, effects=[each.effects.get(axis) for axis in axes])
    for index, card in enumerate(cards):
        if not card.is_family:
            (cell,) = _cells(layout, card.experts)
            yield Ablated(cell=cell, effects=[card.effect.get(axis) for axis in axes], card=index)


def _relative(peak: Floats) -> Floats:
    return np.stack([row / np.median(row[row > 0]) if row.any() else row for row in peak])


def _texts(sample: RoutingSample, layout: Layout, room: int) -> Texts:
    number_type = np.dtype("u1" if layout.experts < 256 else "<u2")
    per_token = len(layout.layers) * layout.active * (number_type.itemsize + 1)
    ends = list(accumulate(len(text.pieces) for text in sample.texts))
    count = max(1, sum(end * per_token <= room for end in ends))
    is_first = np.isin(np.arange(ends[-1]), [0, *ends])
    return Texts(
        texts=sample.texts[:count],
        experts=_encoded(sample.experts[:, : ends[count - 1]].astype(number_type)),
        shares=_encoded(np.rint(sample.shares[:, : ends[count - 1]].astype(float) * 255).astype("u1")),
        first=_halves(_mean_weight(sample, is_first, layout)),
        later=_halves(_mean_weight(sample, ~is_first, layout)),
    )


def _mean_weight(sample: RoutingSample, tokens: NDArray[np.bool_], layout: Layout) -> Floats:
    """[L, E]"""
    totals = [
        np.bincount(experts[tokens].ravel(), shares[tokens].ravel(), layout.experts + 1)[:-1]
        for experts, shares in zip(sample.experts, sample.shares, strict=True)
    ]
    return np.stack(totals) / tokens.sum()


def _halves(values: Floats) -> str:
    largest = float(np.finfo(np.float16).max)
    return _encoded(values.clip(-largest, largest).astype("<f2"))


def _encoded(values: NDArray[Any]) -> str:
    return b64encode(values.tobytes()).decode()
