"""Choose each target's family from the atlas. A target is an axis, or a group of axes."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from lesion.core.conditions import OPERATORS, Operator
from lesion.core.errors import LesionError
from lesion.core.experts import ExpertSet, Layout, pairs
from lesion.core.hashing import generator
from lesion.core.requests import Floats
from lesion.families.atlas import Atlas, by_pair, ranking
from lesion.families.methods import scores

SPLITS = 5
Targets = Mapping[str, Sequence[str]]
"""The axes of each target, by its name."""


@dataclass(frozen=True)
class Selector:
    method: str = "contrast"
    scope: str = "layer"
    size: int | None = None
    exclude: Sequence[int] = ()
    layers: Sequence[int] | None = None
    critical: ExpertSet = field(default_factory=dict)
    operator: Operator = "mask"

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
        allowed = (expert for expert in range(layout.experts) if expert not in self.exclude)
        fill(layout, allowed, self.size_in(layout), self.operator)

    def preferences(self, layout: Layout, values: Floats) -> dict[int, list[int]]:
        """For each layer, the experts that may be chosen, best first. `values` is [L, E] or [1, E]."""
        order = np.broadcast_to(ranking(values), (len(layout.layers), layout.experts))
        result = {}
        for layer in self.layers_in(layout):
            out = self.barred(layer) | set(self.exclude)
            result[layer] = [expert for expert in order[layout.layers.index(layer)].tolist() if expert not in out]
        return result

    def ranked(self, atlas: Atlas, axes: Sequence[str], family: ExpertSet) -> list[tuple[int, int]]:
        """Layer and expert of each member, the strongest first."""
        members, layout = sorted(pairs(family)), atlas.layout
        if not set(axes) < set(atlas.axes):
            return members
        values = np.broadcast_to(scores(atlas, self.method, self.tied, axes), (len(layout.layers), layout.experts))
        return sorted(members, key=lambda member: -values[layout.layers.index(member[0]), member[1]])

    def choose(self, atlas: Atlas, targets: Targets) -> dict[str, ExpertSet]:
        layout, families = atlas.layout, {}
        for name, axes in targets.items():
            ranked = self.preferences(layout, scores(atlas, self.method, self.tied, axes))
            families[name] = best(layout, ranked, self.size_in(layout), self.operator)
        return families


def take(layout: Layout, preference: Sequence[int], size: int, operator: Operator) -> list[int]:
    """The first experts in order of preference, `size` at most, that the operator can be applied to together."""
    if not OPERATORS[operator].fault(layout, preference[:size]):
        return list(preference[:size])
    chosen: list[int] = []
    for expert in preference:
        if len(chosen) == size:
            break
        if not OPERATORS[operator].fault(layout, [*chosen, expert]):
            chosen.append(int(expert))
    return chosen


def fill(layout: Layout, preference: Iterable[int], size: int, operator: Operator = "mask") -> list[int]:
    """As `take`, but exactly `size`."""
    candidates = list(preference)
    chosen = take(layout, candidates, size, operator)
    if len(chosen) < size:
        faults = (OPERATORS[operator].fault(layout, [*chosen, other]) for other in candidates if other not in chosen)
        fault = next(faults, "the rest are excluded or critical, or there are no more")
        raise LesionError(
            f"Cannot {operator} {size} experts in a layer: past {len(chosen)}, {fault}. Choose a smaller size."
        )
    return chosen


def best(layout: Layout, ranked: dict[int, list[int]], size: int, operator: Operator) -> ExpertSet:
    return {layer: sorted(fill(layout, order, size, operator)) for layer, order in ranked.items()}


def shuffled(atlas: Atlas, seed: int) -> Atlas:
    """Made-up axes that each get an even part of every real axis's texts: a negative control."""
    random = generator(seed, "shuffled labels")
    by_axis = np.lexsort((random.random(len(atlas.labels)), atlas.labels))
    labels = np.empty_like(atlas.labels)
    labels[by_axis] = random.permutation(len(atlas.axes))[np.arange(len(labels)) % len(atlas.axes)]
    return atlas.relabelled(labels)


def jaccard(first: ExpertSet, second: ExpertSet) -> float:
    ours, theirs = pairs(first), pairs(second)
    return len(ours & theirs) / len(ours | theirs)


def overlap(families: Mapping[str, ExpertSet]) -> dict[str, float | None]:
    sets = list(families.values())
    return by_pair(list(families), np.array([[jaccard(first, second) for second in sets] for first in sets]))


def stability(atlas: Atlas, selector: Selector, targets: Targets, seed: int) -> dict[str, float]:
    """The mean Jaccard index between families chosen from two halves of the atlas."""
    random, found = generator(seed, "split half"), []
    for _ in range(SPLITS):
        odd = np.lexsort((random.random(len(atlas.labels)), atlas.labels)).argsort() % 2
        first, second = (
            selector.choose(atlas.relabelled(np.where(odd == half, atlas.labels, -1)), targets) for half in (0, 1)
        )
        found.append([jaccard(first[name], second[name]) for name in targets])
    return dict(zip(targets, np.mean(found, 0).tolist(), strict=True))
