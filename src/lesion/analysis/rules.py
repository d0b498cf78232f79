"""The three rules, and the outcome of one condition in one pass.

A axes, of which M are the family's own and O the others; D draws. Effects may have leading dimensions, for trials.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from math import ceil, sqrt
from typing import cast

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtri, stdtrit

from lesion.analysis.band import BANDS, tail_band
from lesion.analysis.intervals import ALPHA
from lesion.core.hashing import generator
from lesion.core.requests import Floats
from lesion.records.verdict import Outcome

Bools = NDArray[np.bool_]
CLAIMS = ("modular", "specific")
FAILED = ("entangled", "within_null")
OPEN = ("inconclusive", "boundary")
TRIALS, CHANCE_TO_SETTLE, MOST_GROWTH = 400, 0.85, 100


def selective(on_target: Floats | float, worst_off_target: Floats | float, selectivity: float) -> Bools:
    return np.less_equal(worst_off_target, np.multiply(on_target, selectivity))


def over(on_target: Floats | float, band: Floats | float) -> Bools:
    return np.greater(on_target, np.maximum(band, 0))


@dataclass(frozen=True)
class Evidence:
    mean: Floats
    """[..., A], and so are its bounds."""
    low: Floats
    high: Floats
    random: Floats
    """[A, D]: the effects of the random sets."""
    own: Bools
    """[A]."""
    room: Floats
    """[A]: how far each axis could fall."""
    selectivity: float = 1 / 3
    band_kind: str = "tail"
    alpha: float = ALPHA
    """Of the bounds."""
    narrowed: Floats | float = 1.0
    """[A]: the draws' `narrowing`."""

    def among(self, kept: Bools) -> "Evidence":
        effects = {name: getattr(self, name)[..., kept] for name in ("mean", "low", "high", "own", "room")}
        narrowed = np.broadcast_to(self.narrowed, kept.shape)[kept]
        return replace(self, random=self.random[kept], narrowed=narrowed, **effects)

    @cached_property
    def tail(self) -> Floats:
        return tail_band(self.random, self.alpha / 2, narrowed=self.narrowed)

    @cached_property
    def _registered(self) -> Floats:
        return BANDS[self.band_kind](self.random, narrowed=self.narrowed)

    @cached_property
    def band(self) -> Floats:
        """[A]: the registered one, or where tests are corrected for their number, the higher one that this takes."""
        return self._registered if self.alpha == ALPHA else np.maximum(self._registered, self.tail)

    @property
    def null_mean(self) -> Floats:
        return self.random.mean(-1)

    @property
    def excess(self) -> Floats:
        return self.mean - self.null_mean

    def margin_of(self, draws: Floats) -> Floats:
        """[..., D] to [...]: half the width of an interval for their mean."""
        count = draws.shape[-1]
        return stdtrit(count - 1, 1 - self.alpha / 2) * draws.std(-1, ddof=1) / sqrt(count)

    @property
    def excess_bounds(self) -> tuple[Floats, Floats]:
        margin = self.margin_of(self.random)
        below, above = np.hypot(self.mean - self.low, margin), np.hypot(self.high - self.mean, margin)
        return self.excess - below, self.excess + above

    def _paper_rule(self, on: Floats, off: Floats) -> Bools:
        on, off = on[..., self.own], off[..., ~self.own]
        return over(on, self.band[self.own]).all(-1) & selective(on.min(-1), off.max(-1), self.selectivity)

    @property
    def point_rule(self) -> Bools:
        return self._paper_rule(self.mean, self.mean)

    @property
    def ci_rule(self) -> Bools:
        return self._paper_rule(self.low, self.high)

    @cached_property
    def contrasts(self) -> tuple[Floats, Floats, Floats]:
        """[..., M, O]: the allowed part of an own axis's excess less another's, and the way down and up to its bounds.

        Items and draws both add to the bounds. A random set that hurts one axis hurts the others too, so the draws'
        part is taken from their own contrasts.
        """
        own, below, above = self.own, self.mean - self.low, self.high - self.mean

        def on(values: Floats) -> Floats:
            return self.selectivity * values[..., own, None]

        def off(values: Floats) -> Floats:
            return values[..., None, ~own]

        draws = self.margin_of(np.moveaxis(on(self.random.T) - off(self.random.T), 0, -1))
        return (
            on(self.excess) - off(self.excess),
            np.sqrt(on(below) ** 2 + off(above) ** 2 + draws**2),
            np.sqrt(on(above) ** 2 + off(below) ** 2 + draws**2),
        )

    @property
    def spared(self) -> Bools:
        """[..., O]."""
        contrast, down, _ = self.contrasts
        return np.all(contrast - down >= 0, axis=-2)

    @property
    def excess_rule(self) -> Bools:
        return np.all(self.spared, axis=-1)

    @property
    def harmed(self) -> Bools:
        """[..., O]. One of many contrasts is enough to refute, so each is held to a stricter level."""
        contrast, _, up = self.contrasts
        stricter = ndtri(self.alpha / 2 / self.own.sum() / (~self.own).sum()) / ndtri(self.alpha / 2)
        return np.any(contrast + stricter * up < 0, axis=-2)

    @property
    def over_null(self) -> Bools:
        """The tail band has the noise of items in it already, since the draws were measured on items too."""
        beats = over(self.mean, np.maximum(self.band, self.tail)) & over(self.low, self.null_mean)
        return np.all(beats[..., self.own], axis=-1)

    @property
    def within_null(self) -> Bools:
        """A band from few draws is wide for want of knowledge, so some draw must really have done as much."""
        reached = np.minimum(self._registered, self.random.max(-1))
        return np.any(~over(self.high, reached)[..., self.own], axis=-1)

    @property
    def has_room(self) -> Bools:
        """[..., O]."""
        return self.room[~self.own] >= self.selectivity * self.mean[..., self.own].min(-1, keepdims=True)

    @property
    def outcomes(self) -> NDArray[np.str_]:
        room = self.has_room.all(-1)
        first_that_fits = {
            "modular": self.ci_rule & room,
            "specific": self.over_null & self.excess_rule & room,
            "boundary": self.point_rule & room,
            "within_null": self.within_null,
            "entangled": self.harmed.any(-1),
        }
        return np.select(list(first_that_fits.values()), list(first_that_fits), "inconclusive")

    @property
    def outcome(self) -> Outcome:
        return cast(Outcome, self.outcomes.item())

    @property
    def dissents(self) -> bool:
        """The outcome is open, yet the pass was large enough to show a clean module, and its estimates are of none."""
        contrast, down, _ = self.contrasts
        large_enough = (self.selectivity * self.excess[self.own, None] >= down).all()
        return bool(self.outcome == "inconclusive" and self.over_null and large_enough and (contrast < 0).any())

    def items_to_settle(self, items: int) -> int | None:
        """How many items an axis would most likely close an open outcome. None if no likely number would.

        The true effects are known no better than their intervals, so each trial draws them anew.
        """
        error = (self.high - self.low) / 2 / -ndtri(self.alpha / 2)
        noise = error * generator("settle").standard_normal((TRIALS, len(error)))
        for growth in np.geomspace(1.25, MOST_GROWTH, 20):
            mean, width = self.mean + noise * sqrt(1 + 1 / growth), growth**-0.5
            low, high = mean - width * (self.mean - self.low), mean + width * (self.high - self.mean)
            settled = ~np.isin(replace(self, mean=mean, low=low, high=high).outcomes, OPEN)
            if settled.mean() >= CHANCE_TO_SETTLE:
                return ceil(items * growth)
        return None
