"""Which sets of experts a checkpoint can be without.

A configuration holds one number of experts, and routing groups are equal runs of them. So every group of every MoE
layer must lose as many.

L MoE layers, E experts, G routing groups.
"""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from lesion.core.experts import ExpertSet, Layout
from lesion.core.requests import Floats, Ints

Flags = NDArray[np.bool_]


def as_flags(layout: Layout, experts: ExpertSet) -> Flags:
    """[L, E]."""
    return np.array([np.isin(range(layout.experts), experts.get(layer, [])) for layer in layout.layers])


def as_experts(layout: Layout, flags: Flags) -> ExpertSet:
    return {layer: np.flatnonzero(row).tolist() for layer, row in zip(layout.layers, flags, strict=True) if row.any()}


def count_by_group(layout: Layout, flags: Flags) -> Ints:
    """[L, G]."""
    return flags.reshape(len(flags), layout.groups, -1).sum(-1)


def possible_sizes(layout: Layout) -> list[int]:
    """The numbers of experts a layer that a smaller model can have."""
    per_group = layout.experts // layout.groups
    return [
        layout.experts - lost * layout.groups
        for lost in range(per_group - 1, 0, -1)
        if not layout.mask_fault([expert for expert in range(layout.experts) if expert % per_group < lost])
    ]


def nearest_sizes(size: int, possible: Iterable[int]) -> list[int]:
    """The closest from below and from above."""
    ordered = sorted(possible)
    return [each for each in ordered if each < size][-1:] + [each for each in ordered if each > size][:1]


def lowest(layout: Layout, worth: Floats, count: int, first: Flags | None = None, last: Flags | None = None) -> Flags:
    """[L, E]: the `count` experts of least worth in each layer, as many from each routing group.

    Whatever their worth, experts in `first` are taken before the others, and those in `last` after.
    """
    tier = np.zeros(worth.shape)
    if first is not None:
        tier[first] = -1
    if last is not None:
        tier[last] = 1
    grouped = (len(worth), layout.groups, -1)
    ranks = np.lexsort((worth.reshape(grouped), tier.reshape(grouped))).argsort()  # [L, G, E / G]
    return (ranks < count // layout.groups).reshape(worth.shape)
