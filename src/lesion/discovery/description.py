"""A found family in detail: each member's part, the curve against size, and a second seed."""

import numpy as np

from lesion.discovery.search import Search
from lesion.families.atlas import ranking
from lesion.records.discovery import FoundFamily, Member, SecondSeed

CURVE_POINTS = 4


def describe(search: Search) -> FoundFamily:
    space, target = search.space, search.target
    experts, parts = sorted(search.members), search.parts()
    order = ranking(parts.mean(1)).tolist()
    members = []
    for at in order:
        layer, expert = space.place(experts[at])
        by_axis = dict(zip(target.on, parts[at].tolist(), strict=True))
        members.append(Member(layer=layer, expert=expert, part=parts[at].mean(), parts=by_axis))
    sizes = np.unique(np.ceil(np.arange(1, CURVE_POINTS + 1) * len(order) / CURVE_POINTS).astype(int))
    return FoundFamily(
        axes=list(target.on),
        domain=target.domain,
        members=members,
        curve=search.measure([frozenset(experts[at] for at in order[:size]) for size in sizes]),
    )


def agreement(first: Search, second: Search) -> SecondSeed:
    shared = len(first.members & second.members)
    return SecondSeed(
        experts=second.space.as_set(second.members),
        measured=second.measure([second.members])[0],
        shared=shared,
        jaccard=shared / len(first.members | second.members),
    )
