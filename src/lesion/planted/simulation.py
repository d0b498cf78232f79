"""Paired differences whose true mean is known, to measure how often an interval covers it."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from lesion.core.requests import Floats

ITEMS = 80


@dataclass(frozen=True)
class Scenario:
    draw: Callable[[np.random.Generator], Floats]
    truth: float
    group_size: int = 1
    accuracy: bool = False

    @property
    def groups(self) -> list[str]:
        return [str(index // self.group_size) for index in range(ITEMS)]


SCENARIOS = {
    "normal": Scenario(lambda random: random.normal(0.5, 1, ITEMS), 0.5),
    "skewed (lognormal, sigma 1)": Scenario(lambda random: random.lognormal(0, 1, ITEMS), float(np.exp(0.5))),
    "clustered (16 groups of 5, correlation 0.5)": Scenario(
        lambda random: random.normal(0.5, 1, ITEMS) + random.normal(0, 1, ITEMS // 5).repeat(5), 0.5, group_size=5
    ),
    "accuracy (3% worse, 1% better)": Scenario(
        lambda random: random.choice([1.0, -1.0, 0.0], ITEMS, p=[0.03, 0.01, 0.96]), 0.02, accuracy=True
    ),
}
