"""One axis's scores in one pass, and the effects that follow from them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from lesion.analysis.intervals import ALPHA, Bootstrap, Interval
from lesion.core.conditions import BASELINE
from lesion.core.hashing import generator
from lesion.core.requests import Floats

LEAST_LENGTH_CORRELATION = 0.5


@dataclass
class AxisScores:
    scores: dict[str, Floats]
    """For each condition, [N]."""
    ids: list[str]
    groups: list[str]
    tokens: Floats
    size: Floats
    """Scored bytes."""
    cut: Any
    accuracy: bool
    chance: float
    resamples: int
    seed: tuple[Any, ...]

    @cached_property
    def bootstrap(self) -> Bootstrap:
        return Bootstrap(self.groups, self.resamples, generator(*self.seed))

    def differences(self, conditions: Sequence[str]) -> Floats:
        """[C, N]. Positive is worse, in either unit."""
        change = np.stack([self.scores[name] for name in conditions]) - self.scores[BASELINE.name]
        return 0.0 - change if self.accuracy else change

    def effects(self, conditions: Sequence[str]) -> list[float]:
        return self.differences(conditions).mean(1).tolist()

    def intervals(self, conditions: Sequence[str], alpha: float = ALPHA) -> dict[str, Interval]:
        return dict(
            zip(conditions, self.bootstrap.intervals(self.differences(conditions), self.accuracy, alpha), strict=True)
        )

    def stuck(self, floor_margin: float, least_changed: float) -> str | None:
        """Why this axis can show no damage, if it cannot."""
        baseline = float(self.scores[BASELINE.name].mean())
        if self.accuracy and baseline <= self.chance + floor_margin:
            return f"its accuracy of {baseline:.2f} is within {floor_margin:g} of chance"
        if (np.abs(self.differences(list(self.scores))) > 1e-6).mean(1).max() < least_changed:
            return f"no condition changes {least_changed:.0%} of its items"
        return None

    def rescaled(self, factor: Floats, ids: Sequence[str] | None = None) -> "AxisScores":
        """The same scores in another unit, on all items or on some."""
        place = {each: index for index, each in enumerate(self.ids)}
        kept = [place[each] for each in (self.ids if ids is None else ids)]
        scores: dict[str, Floats] = {name: (values * factor)[kept] for name, values in self.scores.items()}
        chosen, groups = [self.ids[index] for index in kept], [self.groups[index] for index in kept]
        other = AxisScores(
            scores,
            chosen,
            groups,
            self.tokens[kept],
            self.size[kept],
            self.cut[kept],
            False,
            0.0,
            self.resamples,
            self.seed,
        )
        if ids is None:
            other.bootstrap = self.bootstrap
        return other


def parallel_items(axes: Sequence[AxisScores]) -> list[str]:
    """Items that are one whole passage in every language. Unrelated corpora can share ids, but not lengths too."""
    whole = [
        {each: size for each, size, cut in zip(axis.ids, axis.size, axis.cut, strict=True) if not cut} for axis in axes
    ]
    common = sorted(set.intersection(*map(set, whole)))
    if len(common) < 8 or any(len({g for i, g in zip(a.ids, a.groups, strict=True) if i in common}) < 3 for a in axes):
        return []
    with np.errstate(invalid="ignore", divide="ignore"):
        related = np.corrcoef([[sizes[each] for each in common] for sizes in whole]) > LEAST_LENGTH_CORRELATION
    return common if related.all() else []
