"""Paired differences whose true mean is known, to measure how often an interval covers it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from lesion.core.requests import Floats

ITEMS = 80


@dataclass(frozen=True)
class Scenario:
    draw: Callable[[np.random.Generator], Floats]
    truth: float
    group_sizes: Sequence[int] = (1,) * ITEMS
    accuracy: bool = False

    @property
    def groups(self) -> list[str]:
        return [str(group) for group, size in enumerate(self.group_sizes) for _ in range(size)]


def _clustered(*sizes: int) -> Scenario:
    def draw(random: np.random.Generator) -> Floats:
        return random.normal(0.5, 1, sum(sizes)) + random.normal(0, 1, len(sizes)).repeat(sizes)

    return Scenario(draw, 0.5, sizes)


SCENARIOS = {
    "normal": Scenario(lambda random: random.normal(0.5, 1, ITEMS), 0.5),
    "skewed (lognormal, sigma 1)": Scenario(lambda random: random.lognormal(0, 1, ITEMS), float(np.exp(0.5))),
    "clustered (16 groups of 5, correlation 0.5)": _clustered(*[5] * 16),
    "groups of 100, 10 and 10": _clustered(100, 10, 10),
    "a group of 60 beside 60 single items": _clustered(60, *[1] * 60),
    "accuracy (3% worse, 1% better)": Scenario(
        lambda random: random.choice([1.0, -1.0, 0.0], ITEMS, p=[0.03, 0.01, 0.96]), 0.02, accuracy=True
    ),
}
