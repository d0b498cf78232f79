"""Which axes and groups to search for: every axis, and the groups that the routing sets apart from their domain."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from lesion.discovery.space import Space, Target
from lesion.families.atlas import ranking


def most_targets(axes: int) -> int:
    """In a domain of so many axes: each of them, and as many groups."""
    return 0 if axes < 2 else axes + min(axes, 2**axes - 2 - axes)


def propose(space: Space, groups: Mapping[str, Sequence[str]]) -> list[Target]:
    """The study's own groups are always tried, under their names."""
    named = {frozenset(axes): name for name, axes in groups.items()}
    targets = [space.target(name, axes) for name, axes in groups.items()]
    for axes in space.domains.values():
        for members in [*((axis,) for axis in axes), *routed_apart(space, axes)][: most_targets(len(axes))]:
            if frozenset(members) not in named:
                targets.append(space.target("+".join(members), members))
    return targets


def routed_apart(space: Space, axes: Sequence[str]) -> list[tuple[str, ...]]:
    """Groups, the best supported first.

    Each expert orders the axes by how much they use it, and supports the first two, the first three and so on by the
    gap that follows them. So no list of all groups is needed.
    """
    load = np.stack([space.load(space.texts_of(axis))[space.allowed] for axis in axes], 1)  # [expert, axis]
    orders = ranking(load)
    gaps = -np.diff(np.take_along_axis(load, orders, 1))
    support: dict[tuple[int, ...], float] = defaultdict(float)
    for order, after in zip(orders.tolist(), gaps.tolist(), strict=True):
        for size in range(2, len(axes)):
            support[tuple(sorted(order[:size]))] += after[size - 1] ** 2  # squared, as many small gaps are noise
    return [tuple(axes[at] for at in group) for group in sorted(support, key=lambda group: -support[group])]
