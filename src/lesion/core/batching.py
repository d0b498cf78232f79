from collections.abc import Sequence

import numpy as np


def batches(lengths: Sequence[int], budget: int, padded: bool) -> list[list[int]]:
    """Group indices, longest first, into batches of at most `budget` tokens. A longer item goes alone."""
    order = sorted(range(len(lengths)), key=lambda index: -lengths[index])
    # Aim for equal batches: a small last one would cost a whole read of the weights.
    count = max(1, -(-sum(lengths) // budget))
    even = sum(lengths) / count
    groups: list[list[int]] = []
    used = 0
    for index in order:
        cost = lengths[groups[-1][0]] if padded and groups else lengths[index]
        if not groups or used + cost > budget or (not padded and used >= even):
            groups.append([])
            used, cost = 0, lengths[index]
        groups[-1].append(index)
        used += cost
    return groups


def like_lengths(lengths: Sequence[int], overhead: int) -> list[list[int]]:
    """Group indices, longest first, into the padded batches that cost least, if each costs `overhead` tokens more."""
    order = sorted(range(len(lengths)), key=lambda index: -lengths[index])
    widths = np.array([lengths[index] for index in order])
    edges = np.append(np.flatnonzero(np.diff(widths, prepend=-1)), len(order))  # equal lengths stay together
    least, cut = np.zeros(len(edges), int), np.zeros(len(edges), int)
    for end in range(1, len(edges)):
        costs = least[:end] + widths[edges[:end]] * (edges[end] - edges[:end]) + overhead
        least[end], cut[end] = costs.min(), costs.argmin()
    groups, end = [], len(edges) - 1
    while end:
        groups.append(order[edges[cut[end]] : edges[end]])
        end = cut[end]
    return groups[::-1]
