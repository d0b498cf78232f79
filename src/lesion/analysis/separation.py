"""The structural control: do axes of one domain use the same experts more than axes of different domains?"""

import numpy as np

from lesion.core.hashing import generator
from lesion.core.languages import flores_code
from lesion.core.requests import Floats
from lesion.families.atlas import Atlas, top_half_jaccard
from lesion.records.atlas import Separation

RESAMPLES = 200


def domains_for(axes: list[str], declared: dict[str, list[str]]) -> dict[str, list[str]]:
    """An axis in no declared domain counts as a language if it is named like one, and else as a capability."""
    domains = {name: [axis for axis in members if axis in axes] for name, members in declared.items()}
    for axis in axes:
        if not any(axis in members for members in declared.values()):
            domains.setdefault("language" if flores_code(axis) else "capability", []).append(axis)
    return {
        name: members for name, members in sorted(domains.items(), key=lambda pair: pair[0] != "language") if members
    }


def separation(atlas: Atlas, declared: dict[str, list[str]], seed: int) -> Separation:
    """The gap is the first domain's mean Jaccard index within itself, minus its mean with all other axes."""
    domains = domains_for(atlas.axes, declared)
    inside = {name: np.isin(atlas.axes, members) for name, members in domains.items() if len(members) > 1}
    pairs = {name: np.triu(np.outer(members, members), 1) for name, members in inside.items()}
    mass = atlas.measures["mass"].sum(1)  # [N, E]
    owners = (atlas.labels == np.arange(len(atlas.axes))[:, None]).astype(np.float64)  # [A, N]
    jaccard = top_half_jaccard(owners @ mass)
    within = {name: float(jaccard[pair].mean()) for name, pair in pairs.items()}
    if not inside or len(domains) < 2:
        return Separation(within=within)
    first = next(iter(inside))
    across = np.outer(inside[first], ~inside[first])

    def gap(weights: Floats) -> float:
        indices = top_half_jaccard(weights @ mass)
        return float(indices[pairs[first]].mean() - indices[across].mean())

    found = gap(owners)
    result = Separation(within=within, domain=first, across=jaccard[across].mean(), gap=found)
    if len(mass) == len(atlas.axes):  # a published atlas has totals only
        return result
    random = generator(seed, "separation")

    def resampled() -> Floats:
        return np.stack([random.multinomial(int(row.sum()), row / row.sum()) for row in owners]).astype(np.float64)

    # Resampling blurs every top half, which biases the gap, so only the spread is taken from it.
    spread = 1.96 * float(np.std([gap(resampled()) for _ in range(RESAMPLES)], ddof=1))
    shuffled = [gap(random.permutation(owners, axis=1)) for _ in range(RESAMPLES)]
    return result.model_copy(
        update={
            "gap_ci": (found - spread, found + spread),
            "shuffled_gap": float(np.mean(shuffled)),
            "shuffled_gap_range": tuple(np.quantile(shuffled, [0.025, 0.975]).tolist()),
        }
    )
