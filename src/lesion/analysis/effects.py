"""One axis's scores in one pass, and the effects that follow from them."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from lesion.analysis.intervals import ALPHA, Bootstrap, Interval
from lesion.core.conditions import BASELINE
from lesion.core.hashing import generator
from lesion.core.requests import Floats

LEAST_LENGTH_CORRELATION = 0.5
NEAR_CHANCE_NLL = 0.75
"""Of the NLL of guessing evenly among the vocabulary."""


@dataclass
class AxisScores:
    scores: dict[str, Floats]
    """For each condition, [N]. A random set has NaN outside its fold."""
    ids: list[str]
    groups: list[str]
    tokens: Floats
    size: Floats
    """Scored bytes."""
    cut: NDArray[np.bool_]
    accuracy: bool
    chance: float | None
    """What guessing scores, where that is known."""
    resamples: int
    seed: tuple[str | int, ...]
    failed: dict[str, NDArray[np.bool_]] = field(default_factory=dict)
    """For each condition, the generated answers that were unparsed, cut off or timed out."""

    @cached_property
    def bootstrap(self) -> Bootstrap:
        return Bootstrap(self.groups, self.resamples, generator(*self.seed))

    @property
    def baseline(self) -> float:
        return float(self.scores[BASELINE.name].mean())

    @property
    def room(self) -> float:
        """How far the axis can fall before it is at chance."""
        if self.chance is None:
            return np.inf
        return self.baseline - self.chance if self.accuracy else self.chance - self.baseline

    def differences(self, conditions: Sequence[str]) -> Floats:
        """[C, N]. Positive is worse, in either unit."""
        change = np.stack([self.scores[name] for name in conditions]) - self.scores[BASELINE.name]
        return 0.0 - change if self.accuracy else change

    def effects(self, conditions: Sequence[str]) -> Floats:
        """[C]. NaN for a condition that was scored on none of the items."""
        differences = self.differences(conditions)
        with np.errstate(invalid="ignore"):
            return np.nansum(differences, 1) / np.isfinite(differences).sum(1)

    def intervals(self, conditions: Sequence[str], alpha: float = ALPHA) -> dict[str, Interval]:
        found = self.bootstrap.intervals(self.differences(conditions), self.accuracy, alpha)
        return dict(zip(conditions, found, strict=True))

    def from_failures(self, condition: str) -> float | None:
        if condition not in self.failed:
            return None
        changed = self.failed[condition] != self.failed[BASELINE.name]
        return float(self.differences([condition])[0, changed].sum() / len(self.ids))

    def stuck(self, floor_margin: float, least_changed: float) -> str | None:
        """Why this axis can show no damage, if it cannot."""
        if self.accuracy and self.room <= floor_margin:
            return f"its accuracy of {self.baseline:.2f} is within {floor_margin:g} of chance"
        if not self.accuracy and self.chance and self.baseline >= NEAR_CHANCE_NLL * self.chance:
            return f"its NLL of {self.baseline:.1f} is near the {self.chance:.1f} of guessing by chance"
        moved = np.abs(self.differences(list(self.scores))) > 1e-6
        if moved.mean(1).max() < least_changed:
            return f"no condition changes {least_changed:.0%} of its items"
        return None

    def rescaled(self, factor: Floats, ids: Sequence[str] | None = None) -> "AxisScores":
        """The same scores in another unit, on all items or on some."""
        place = {each: index for index, each in enumerate(self.ids)}
        kept = [place[each] for each in (self.ids if ids is None else ids)]
        other = replace(
            self,
            scores={name: (values * factor)[kept] for name, values in self.scores.items()},
            ids=[self.ids[index] for index in kept],
            groups=[self.groups[index] for index in kept],
            tokens=self.tokens[kept],
            size=self.size[kept],
            cut=self.cut[kept],
            chance=None,
        )
        if ids is None:
            other.bootstrap = self.bootstrap
        return other


def parallel_items(axes: Sequence[AxisScores]) -> list[str]:
    """Items that are one whole passage in every language. Unrelated corpora can share ids, but not lengths too."""
    whole = [
        {each: size for each, size, cut in zip(axis.ids, axis.size, axis.cut, strict=True) if not cut} for axis in axes
    ]
    common = set.intersection(*map(set, whole))
    groups = [{group for each, group in zip(axis.ids, axis.groups, strict=True) if each in common} for axis in axes]
    if len(common) < 8 or min(map(len, groups)) < 3:
        return []
    ids = sorted(common)
    with np.errstate(invalid="ignore", divide="ignore"):
        related = np.corrcoef([[sizes[each] for each in ids] for sizes in whole]) > LEAST_LENGTH_CORRELATION
    return ids if related.all() else []
