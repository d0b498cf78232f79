"""Which experts are worth testing as critical."""

import numpy as np

from lesion.families.atlas import Atlas, ranking

LEAST_RATIO, MOST_CANDIDATES = 8.0, 32
ITEMS = 8
"""Of each axis, on which a candidate is ablated."""


def candidates(atlas: Atlas) -> list[tuple[int, int, float]]:
    """Layer, expert and ratio, for experts whose largest output dwarfs that of their layer's median used expert."""
    peak = atlas.measures["peak"].max(0)  # [L, E]
    typical = np.array([np.median(row[row > 0]) if row.any() else 1.0 for row in peak])
    # One expert can set its own layer's median, if it takes all the weight or only sums are seen: ask nearby layers.
    nearby = np.array(
        [np.quantile(typical[max(0, row - 2) : row + 3], 0.5, method="lower") for row in range(len(peak))]
    )
    ratio = peak / np.minimum(typical, nearby)[:, None]
    found = [np.unravel_index(index, ratio.shape) for index in ranking(ratio.ravel())[:MOST_CANDIDATES]]
    return [
        (atlas.layout.layers[row], int(e), float(ratio[row, e])) for row, e in found if ratio[row, e] >= LEAST_RATIO
    ]
