"""The ways to rank experts for an axis. A new one is a function and a row of `METHODS`.

A axes, L layers (1 where the layers are tied), E experts.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from lesion.core.errors import LesionError
from lesion.core.requests import Floats
from lesion.families.atlas import Atlas, normalized


@dataclass(frozen=True)
class Method:
    needs: str
    """The measure of the atlas that it reads."""
    score: Callable[[Atlas, bool, Sequence[int]], Floats]
    """From the atlas, whether layers are tied, and the target's axes, to [L, E]. Higher is more the target's own."""
    description: str
    searches: bool = False
    """Its families come from ablating atlas text. `score` then only orders their runners-up."""


def over_the_rest(values: Floats, own: Sequence[int]) -> Floats:
    """[A, ...] to [...]: the lowest value among the target's axes, less the highest among the others."""
    return values[list(own)].min(0) - np.delete(values, own, axis=0).max(0)


def _pooled(values: Floats, tied: bool) -> Floats:
    return values.sum(1, keepdims=True) if tied else values


def contrast(atlas: Atlas, tied: bool, own: Sequence[int]) -> Floats:
    return over_the_rest(atlas.share(tied), own)


def lift(atlas: Atlas, tied: bool, own: Sequence[int]) -> Floats:
    return np.where(atlas.core(tied), -np.inf, atlas.lift(tied)[list(own)].min(0))


def causal(atlas: Atlas, tied: bool, own: Sequence[int]) -> Floats:
    return over_the_rest(_pooled(atlas.effect, tied), own)


def risk_difference(atlas: Atlas, tied: bool, own: Sequence[int]) -> Floats:
    rate = normalized(_pooled(atlas.total("counts"), tied)) * atlas.layout.active
    return rate[list(own)].min(0) - np.delete(rate, own, axis=0).mean(0)


def reap(atlas: Atlas, tied: bool, own: Sequence[int]) -> Floats:
    when_selected = _pooled(atlas.total("saliency"), tied) / _pooled(atlas.total("counts"), tied).clip(min=1)
    return when_selected[list(own)].min(0)


METHODS = {
    "contrast": Method("mass", contrast, "routing share over the highest share of any other axis"),
    "lift": Method("mass", lift, "routing lift, outside the shared core"),
    "causal": Method("effect", causal, "ablation effect over the highest effect on any other axis"),
    "risk_difference": Method("counts", risk_difference, "risk difference of selection frequency"),
    "reap": Method("saliency", reap, "mean gate weight times output norm"),
    "search": Method("mass", contrast, "a search by exact ablation", searches=True),
}


def scores(atlas: Atlas, method: str, tied: bool, axes: Sequence[str]) -> Floats:
    """[L, E] for one axis, or for a group of them."""
    chosen = METHODS[method]
    if chosen.needs not in atlas.measures:
        raise LesionError(
            f"Method {method!r} needs each expert's {chosen.needs}, which this atlas lacks. Use contrast or lift."
        )
    return chosen.score(atlas, tied, [atlas.axes.index(axis) for axis in axes])
