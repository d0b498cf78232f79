"""Choose each axis's family from the atlas."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from lesion.core.errors import LesionError
from lesion.core.experts import ExpertSet, Layout, pairs
from lesion.core.hashing import generator
from lesion.core.requests import Floats
from lesion.families.atlas import Atlas, by_pair, normalized, ranking

NEEDS = {"contrast": "mass", "lift": "mass", "risk_difference": "counts", "reap": "saliency", "causal": "effect"}
SPLITS = 5


@dataclass(frozen=True)
class Selector:
    method: str = "contrast"
    scope: str = "layer"
    size: int | None = None
    exclude: Sequence[int] = ()
    layers: Sequence[int] | None = None
    critical: ExpertSet = field(default_factory=dict)

    @property
    def tied(self) -> bool:
        return self.scope == "tied"

    def size_in(self, layout: Layout) -> int:
        return self.size or max(1, layout.experts // 8)

    def layers_in(self, layout: Layout) -> list[int]:
        return sorted(set(self.layers or layout.layers))

    def barred(self, layer: int) -> set[int]:
        """Critical experts. Under `tied`, an index that is critical anywhere is left out everywhere."""
        return {expert for at, expert in pairs(self.critical) if self.tied or at == layer}

    def check(self, layout: Layout) -> None:
        layout.resolve(list(self.exclude))
        for layer in self.layers or ():
            layout.require_layer(layer)
        fill(layout, (e for e in range(layout.experts) if e not in self.exclude), self.size_in(layout))


def fill(layout: Layout, preference: Iterable[int], size: int) -> list[int]:
    """The first `size` experts, in order of preference, that the router can do without together."""
    chosen: list[int] = []
    fault = "too many are excluded or critical"
    for expert in preference:
        if len(chosen) == size:
            break
        if found := layout.mask_fault([*chosen, expert]):
            fault = found
        else:
            chosen.append(int(expert))
    if len(chosen) < size:
        raise LesionError(f"Cannot mask {size} experts in a layer: past {len(chosen)}, {fault}. Choose a smaller size.")
    return chosen


def over_the_rest(values: Floats) -> Floats:
    """Each axis's value minus the highest that any other axis has."""
    second, first = np.sort(values, axis=0)[-2:]
    return values - np.where(values == first, second, first)


def scores(atlas: Atlas, method: str, tied: bool) -> Floats:
    """[A, L, E], or [A, 1, E] when tied. Higher is more the axis's own."""
    if NEEDS[method] not in atlas.measures:
        raise LesionError(
            f"Method {method!r} needs each expert's {NEEDS[method]}, which this atlas lacks. Use contrast or lift."
        )

    def pooled(values: Floats) -> Floats:
        return values.sum(1, keepdims=True) if tied else values

    if method == "contrast":
        return over_the_rest(atlas.share(tied))
    if method == "lift":
        return np.where(atlas.core(tied), -np.inf, atlas.lift(tied))
    if method == "causal":
        return over_the_rest(pooled(atlas.effect))
    counts = pooled(atlas.total("counts"))
    if method == "reap":
        return pooled(atlas.total("saliency")) / counts.clip(min=1)
    rate = normalized(counts) * atlas.layout.active
    return rate - (rate.sum(0) - rate) / (len(rate) - 1)


def preferences(atlas: Atlas, selector: Selector, values: Floats) -> dict[int, list[int]]:
    """For each layer, the experts that may be chosen, best first. `values` is [L, E] or [1, E]."""
    layout = atlas.layout
    order = np.broadcast_to(ranking(values), (len(layout.layers), layout.experts))
    result = {}
    for layer in selector.layers_in(layout):
        out = selector.barred(layer) | set(selector.exclude)
        result[layer] = [expert for expert in order[layout.layers.index(layer)].tolist() if expert not in out]
    return result


def best(layout: Layout, ranked: dict[int, list[int]], size: int) -> ExpertSet:
    return {layer: sorted(fill(layout, order, size)) for layer, order in ranked.items()}


def choose_families(atlas: Atlas, selector: Selector) -> dict[str, ExpertSet]:
    values, size = scores(atlas, selector.method, selector.tied), selector.size_in(atlas.layout)
    return {
        axis: best(atlas.layout, preferences(atlas, selector, values[a]), size) for a, axis in enumerate(atlas.axes)
    }


def shuffled_families(atlas: Atlas, selector: Selector, seed: int) -> dict[str, ExpertSet]:
    """Families of made-up axes that each get an even part of every real axis's texts: a negative control."""
    random = generator(seed, "shuffled labels")
    by_axis = np.lexsort((random.random(len(atlas.labels)), atlas.labels))
    labels = np.empty_like(atlas.labels)
    labels[by_axis] = random.permutation(len(atlas.axes))[np.arange(len(labels)) % len(atlas.axes)]
    return choose_families(atlas.relabelled(labels), selector)


def jaccard(first: ExpertSet, second: ExpertSet) -> float:
    ours, theirs = pairs(first), pairs(second)
    return len(ours & theirs) / len(ours | theirs)


def overlap(families: dict[str, ExpertSet]) -> dict[str, float | None]:
    sets = list(families.values())
    return by_pair(list(families), np.array([[jaccard(first, second) for second in sets] for first in sets]))


def stability(atlas: Atlas, selector: Selector, seed: int) -> dict[str, float]:
    """The mean Jaccard index between families chosen from two halves of the atlas."""
    random, found = generator(seed, "split half"), []
    for _ in range(SPLITS):
        odd = np.lexsort((random.random(len(atlas.labels)), atlas.labels)).argsort() % 2
        halves = [
            choose_families(atlas.relabelled(np.where(odd == half, atlas.labels, -1)), selector) for half in (0, 1)
        ]
        found.append([jaccard(halves[0][axis], halves[1][axis]) for axis in atlas.axes])
    return dict(zip(atlas.axes, np.mean(found, 0).tolist(), strict=True))


def profile(atlas: Atlas, axis: str, family: ExpertSet, tied: bool) -> dict[str, Any]:
    """How much of the axis a family carries, and how many members really favour it."""
    members, row = atlas.members(family), atlas.axes.index(axis)
    lift, contrast = (
        np.broadcast_to(v[row], members.shape)[members] for v in (atlas.lift(tied), scores(atlas, "contrast", tied))
    )
    return {"mass": atlas.load(axis, family), "mean_lift": float(lift.mean()), "favouring": int((contrast > 0).sum())}
