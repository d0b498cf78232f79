"""Whether a searched family is worth a test of its own, going by held-back atlas text."""

import numpy as np

from lesion.core.hashing import generator
from lesion.discovery.search import Search
from lesion.discovery.space import Members, Space
from lesion.records.discovery import Outcome

DRAWS = 4


def assess(search: Search) -> tuple[Outcome, dict[str, float] | None]:
    """The outcome, and the mean effects of random sets if it took them to decide."""
    space, meter, target, held_back = search.space, search.meter, search.target, search.split.held_back
    on, effects = len(target.on), meter.effects([search.members], held_back)[0]
    if effects[:on].min() < space.least_effect:
        return "weak", None
    if effects[on:].max() >= effects[:on].min():
        return "entangled", None
    drawn = meter.effects([random_like(space, search.members, draw) for draw in range(DRAWS)], held_back)
    means = dict(zip(target.axes, drawn.mean(0).tolist(), strict=True))
    excess = effects - drawn.mean(0)
    if (excess[:on] < np.maximum(space.least_effect, 2 * drawn.std(0, ddof=1)[:on])).any():
        return "within_null", means
    if excess[on:].max() > space.selectivity * excess[:on].min():
        return "entangled", means
    return "promising", means


def random_like(space: Space, members: Members, draw: int) -> Members:
    """As many other experts in each layer, as far as the router allows."""
    width, drawn = space.atlas.layout.experts, set[int]()
    for start in sorted({expert - expert % width for expert in members}):
        order = start + generator(space.seed, "search null", draw, start).permutation(width)
        drawn |= space.first((x for x in order if x not in members), len(space.in_layer_of(members, start)))
    return frozenset(drawn)
