"""Intervals for a mean paired difference, resampling whole groups of items.

C conditions, N items, G groups, B resamples.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

from lesion.core.requests import Floats

ALPHA = 0.05


class Interval(NamedTuple):
    mean: float
    low: float
    high: float


class Bootstrap:
    """The same resamples for every condition on one axis."""

    def __init__(self, groups: Sequence[str], resamples: int, random: np.random.Generator) -> None:
        self.group_of = np.unique(np.asarray(groups), return_inverse=True)[1]
        self.sizes = np.bincount(self.group_of).astype(np.float64)  # [G]
        self.resamples, self.random = resamples, random

    @property
    def effective_groups(self) -> float:
        """How many equal groups would tell as much, were the items of a group all alike (Kish)."""
        return float(self.sizes.sum() ** 2 / (self.sizes**2).sum())

    @cached_property
    def _times_drawn(self) -> Floats:
        """[B, G]."""
        count = len(self.sizes)
        times = np.empty((self.resamples, count))
        for block in np.array_split(times, 1 + times.size // 2**18):  # blocks that stay in cache
            cells = self.random.integers(count, size=block.shape) + count * np.arange(len(block))[:, None]
            block[:] = np.bincount(cells.ravel(), minlength=block.size).reshape(block.shape)
        return times

    def intervals(self, differences: Floats, accuracy: bool, alpha: float = ALPHA) -> list[Interval]:
        """`differences` is [C, N]."""
        count, items = len(self.sizes), len(self.group_of)
        mean = differences.mean(1)
        residuals = np.stack([np.bincount(self.group_of, row, count) for row in differences - mean[:, None]])  # [C, G]
        small_sample = count / (count - 1)
        plain_error = np.sqrt(small_sample * (residuals**2).sum(1)) / items
        # A large group pulls the mean toward itself and so hides its own residual. Leaving each out in turn shows it.
        error = np.sqrt(((residuals / (items - self.sizes)) ** 2).sum(1) / small_sample)
        student = stdtrit(max(1, self.effective_groups - 1), 1 - alpha / 2)
        if accuracy:
            # Bonett and Price: add one item that got better and one that got worse, so the width is never zero.
            centre = differences.sum(1) / (items + 2)
            variance = (((differences**2).sum(1) + 2) / (items + 2) - centre**2) / (items + 2)
            grouping = np.maximum(1, error**2 / (differences.var(1, ddof=1) / items).clip(min=1e-12))
            half = student * np.sqrt(variance * grouping)
            low, high = np.minimum(mean, (centre - half).clip(-1)), np.maximum(mean, (centre + half).clip(max=1))
        else:
            # Studentized, since percentiles cover too little on skewed effects, and never narrower than Student's.
            times, sizes = self._times_drawn, self.sizes[:, None]
            drawn = times @ sizes  # [B, 1]
            shift = times @ residuals.T / drawn  # [B, C]
            squares = (
                times @ residuals.T**2 - 2 * shift * (times @ (residuals.T * sizes)) + shift**2 * (times @ sizes**2)
            )
            # A resample that misses the few items that moved has next to no error, and would stretch the interval
            # without end.
            errors = np.maximum(np.sqrt(small_sample * squares.clip(0)) / drawn, plain_error / 4).clip(min=1e-300)
            lower, upper = np.quantile(shift / errors, [alpha / 2, 1 - alpha / 2], axis=0)
            low, high = mean - np.maximum(upper, student) * error, mean + np.maximum(-lower, student) * error
        return [Interval(*bounds) for bounds in zip(mean.tolist(), low.tolist(), high.tolist(), strict=True)]
