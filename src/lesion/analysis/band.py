"""How much harm a random set can do by chance. Effects are [..., D], for D draws."""

import numpy as np

from lesion.analysis.intervals import ALPHA
from lesion.core.hashing import generator
from lesion.core.requests import Floats

RESAMPLES = 400


def paper_band(effects: Floats) -> Floats:
    return effects.mean(-1) + 2 * effects.std(-1, ddof=1)


def tail_band(effects: Floats, level: float = ALPHA / 2) -> Floats:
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
    # Whatever the shape of the tail, the ranks hold the error to twice the level.
    rank = int(2 * level * (draws + 1))
    return np.maximum(bound, ranked[..., rank - 1]) if rank else bound


BANDS = {"tail": tail_band, "paper": paper_band}


def band_interval(effects: Floats, kind: str) -> tuple[float, float]:
    """Where the band itself might have fallen, by resampling the draws."""
    again = generator("band").choice(effects, (RESAMPLES, len(effects)))
    low, high = np.quantile(BANDS[kind](again), [ALPHA / 2, 1 - ALPHA / 2])
    return float(low), float(high)


def rank_p(effects: Floats, observed: float) -> float:
    return float(1 + (effects >= observed).sum()) / (1 + len(effects))


def gross_outliers(effects: Floats, least: float) -> list[int]:
    """Draws that stand over the median by `least` and by six robust standard deviations."""
    above = effects - np.median(effects)
    return np.nonzero(above > max(least, 6 * 1.4826 * float(np.median(np.abs(above)))))[0].tolist()
