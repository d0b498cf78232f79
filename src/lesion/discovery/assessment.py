"""Whether a searched family is worth a test of its own, going by held-back atlas text."""

from collections.abc import Sequence

import numpy as np

from lesion.core.hashing import generator
from lesion.discovery.search import Search
from lesion.discovery.space import Members, Space
from lesion.records.discovery import Outcome

DRAWS, LEAST_ERRORS = 4, 2
MUCH_ALIKE, MOSTLY = 1 / 2, 2 / 3


def assess(search: Search) -> tuple[Outcome, dict[str, float] | None]:
    """The outcome, and the mean effects of random sets if it took them to decide."""
    space, meter, target, held_back = search.space, search.meter, search.target, search.split.held_back
    on, effects = len(target.on), meter.effects([search.members], held_back)[0]
    # Every move was chosen for its effect on these texts, so an effect within their noise shows nothing.
    rises = [each[0] for each in meter.rises([search.members], held_back[:on])]
    errors = np.array([each.std() / np.sqrt(max(1, len(each) - 1)) for each in rises])
    if (effects[:on] - LEAST_ERRORS * errors).min() < space.least_effect:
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


def duplicates_among(searches: Sequence[Search]) -> dict[Search, Search]:
    """Families that are not worth a null of their own, each with one that makes it so.

    A family inside a larger one is no duplicate: that it spares the group's other axes is a claim of its own.
    """
    found = {}
    for whole in searches:
        parts = [each for each in searches if set(each.target.on) < set(whole.target.on)]
        covered = {axis for each in parts for axis in each.target.on} == set(whole.target.on)
        known = whole.members & {expert for each in parts for expert in each.members}
        if covered and len(known) >= MOSTLY * len(whole.members):
            found[whole] = max(parts, key=lambda each: len(each.members))
    kept: list[Search] = []
    for search in sorted((each for each in searches if each not in found), key=lambda each: -each.score):
        if better := next((each for each in kept if _are_alike(each, search)), None):
            found[search] = better
        else:
            kept.append(search)
    return found


def _are_alike(first: Search, second: Search) -> bool:
    jaccard = len(first.members & second.members) / len(first.members | second.members)
    return jaccard >= MUCH_ALIKE and not set(first.target.on).isdisjoint(second.target.on)


def random_like(space: Space, members: Members, draw: int) -> Members:
    """As many other experts in each layer, as far as the router allows."""
    width, drawn = space.atlas.layout.experts, set[int]()
    for start in sorted({expert - expert % width for expert in members}):
        order = start + generator(space.seed, "search null", draw, start).permutation(width)
        drawn |= space.first((x for x in order if x not in members), len(space.in_layer_of(members, start)))
    return frozenset(drawn)
