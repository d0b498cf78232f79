from collections.abc import Sequence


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
