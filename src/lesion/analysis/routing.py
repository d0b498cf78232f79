"""What the routing shows by itself, of the atlas and of a family."""

from collections.abc import Sequence

import numpy as np

from lesion.analysis.separation import separation
from lesion.core.experts import ExpertSet
from lesion.families.atlas import Atlas, by_pair, top_half_jaccard
from lesion.families.methods import scores
from lesion.records.atlas import AtlasSummary
from lesion.records.family import Profile

NEAR_DEAD = 0.1
"""Of the uniform share, on every axis."""


def summarize(atlas: Atlas, domains: dict[str, list[str]], seed: int) -> AtlasSummary:
    share, experts = atlas.share(tied=True)[:, 0], atlas.layout.experts
    covered = np.sort(share)[:, ::-1].cumsum(1)
    sizes = sorted({max(1, experts * sixteenths // 16) for sixteenths in (1, 2, 4, 8, 12)})
    with np.errstate(invalid="ignore", divide="ignore"):
        correlation = np.corrcoef(share)
    return AtlasSummary(
        axes=atlas.axes,
        coverage={axis: {size: covered[at, size - 1] for size in sizes} for at, axis in enumerate(atlas.axes)},
        shared_core=atlas.core(tied=True)[0].nonzero()[0].tolist(),
        near_dead=np.flatnonzero(share.max(0) < NEAR_DEAD / experts).tolist(),
        shared_core_by_layer=atlas.as_set(atlas.core(tied=False)),
        near_dead_by_layer=atlas.as_set(atlas.share(tied=False).max(0) < NEAR_DEAD / experts),
        jaccard=by_pair(atlas.axes, top_half_jaccard(share)),
        correlation=by_pair(atlas.axes, np.asarray(correlation)),
        separation=separation(atlas, domains, seed),
    )


def profile(atlas: Atlas, axes: Sequence[str], family: ExpertSet, tied: bool) -> Profile:
    if not set(axes) < set(atlas.axes):
        return Profile()
    members = atlas.members(family)
    lift = atlas.lift(tied)[[atlas.axes.index(axis) for axis in axes]].mean(0)
    contrast = scores(atlas, "contrast", tied, axes)
    return Profile(
        mass=atlas.load(axes, family),
        mean_lift=np.broadcast_to(lift, members.shape)[members].mean(),
        favouring=int((np.broadcast_to(contrast, members.shape)[members] > 0).sum()),
    )
