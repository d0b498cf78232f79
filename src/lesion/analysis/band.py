"""How much harm a random set can do by chance. Effects are [..., D], for D draws."""

from collections.abc import Callable

import numpy as np

from lesion.analysis.intervals import ALPHA
from lesion.core.hashing import generator
from lesion.core.requests import Floats

RESAMPLES = 400
MOST_NARROWING = 0.9


def narrowing(differences: Floats) -> float:
    """How widely the draws would spread on all items, as a part of how they do on their folds.

    `differences` is [D, N], with NaN outside a draw's fold. A family is scored on all items, so that is the spread to
    compare it with. Where the items' noise is most of the spread, little is known of the rest, and the band stays wide.
    """
    counts = np.isfinite(differences).sum(1)
    if len(counts) < 2 or counts.min() < 2 or not (spread := np.nanmean(differences, 1).var(ddof=1)):
        return 1.0
    noise = np.mean(np.nanvar(differences, 1, ddof=1) * (1 / counts - 1 / differences.shape[1]))
    return float(np.sqrt(max(MOST_NARROWING**2, 1 - noise / spread)))


def paper_band(effects: Floats, *, narrowed: Floats | float = 1.0) -> Floats:
    return effects.mean(-1) + 2 * narrowed * effects.std(-1, ddof=1)


def tail_band(effects: Floats, level: float = ALPHA / 2, *, narrowed: Floats | float = 1.0) -> Floats:
    """What one more random set exceeds with probability `level`.

    The effects of random sets are skewed, and their largest fall off about exponentially. For such a tail this bound
    is exact with any number of draws: a new draw passes the (k + 1)-th largest with probability (k + 1) / (D + 1), and
    then passes it by c times the summed excesses of the k largest with probability (1 + c) ** -k.
    """
    draws, ranked = effects.shape[-1], -np.sort(-effects, -1)
    top = min(draws - 1, max(5, draws // 8))
    base = ranked[..., top]
    factor = ((top + 1) / (draws + 1) / level) ** (1 / top) - 1
    bound = base + factor * (ranked[..., :top] - base[..., None]).sum(-1)
    bound = bound - (1 - narrowed) * (bound - effects.mean(-1))
    # Whatever the shape of the tail, the ranks hold the error to twice the level.
    rank = int(2 * level * (draws + 1))
    return np.maximum(bound, ranked[..., rank - 1]) if rank else bound


BANDS: dict[str, Callable[..., Floats]] = {"tail": tail_band, "paper": paper_band}


def band_interval(effects: Floats, kind: str, narrowed: float = 1.0) -> tuple[float, float]:
    """Where the band itself might have fallen, by resampling the draws."""
    again = generator("band").choice(effects, (RESAMPLES, len(effects)))
    low, high = np.quantile(BANDS[kind](again, narrowed=narrowed), [ALPHA / 2, 1 - ALPHA / 2])
    return float(low), float(high)


def rank_p(effects: Floats, observed: float) -> float:
    return float(1 + (effects >= observed).sum()) / (1 + len(effects))


def gross_outliers(effects: Floats, least: float) -> list[int]:
    """Draws that stand over the median by `least` and by six robust standard deviations."""
    above = effects - np.median(effects)
    return np.nonzero(above > max(least, 6 * 1.4826 * float(np.median(np.abs(above)))))[0].tolist()
