"""Simulated scores with a planted answer, on a background like Granite 1B's: general damage, and unequal frailty.

The figures are those of random sets of an eighth of Granite's experts, in nats a token.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from lesion.analysis.effects import AxisScores
from lesion.core.conditions import BASELINE
from lesion.core.requests import Floats


@dataclass(frozen=True)
class Frailty:
    mean: float
    """Of random sets' effects."""
    spread: float
    """The standard deviation of their logarithm."""
    by_item: float
    """The same for one set's effects on single items."""


DOMAINS = [
    {
        "en": Frailty(0.33, 0.18, 0.2),
        "ar": Frailty(0.81, 0.41, 0.2),
        "zh": Frailty(0.70, 0.48, 0.2),
        "es": Frailty(0.76, 0.33, 0.2),
        "fr": Frailty(0.80, 0.28, 0.2),
        "ja": Frailty(0.89, 0.50, 0.2),
    },
    {"math": Frailty(0.27, 0.16, 0.5), "code": Frailty(0.27, 0.35, 0.5), "general": Frailty(0.29, 0.22, 0.5)},
]
AXES = {axis: frailty for domain in DOMAINS for axis, frailty in domain.items()}
HYPOTHESES = ["ar", "zh", "es", "math", "code", "general"]
CORRELATION = 0.6
"""Between one random set's effects on two axes."""
ITEM_NOISE, BASELINE_NLL, TOKENS = 0.17, 2.5, 100.0
Effects = dict[str, float]
"""A condition's true effect on each axis."""


def random_set(random: np.random.Generator) -> Effects:
    shared = CORRELATION**0.5 * random.standard_normal()
    own = (1 - CORRELATION) ** 0.5 * random.standard_normal(len(AXES))
    return {
        axis: each.mean * float(np.exp(each.spread * (shared + deviation) - each.spread**2 / 2))
        for (axis, each), deviation in zip(AXES.items(), own, strict=True)
    }


def module(own: str, excess: float, ratio: float, random: np.random.Generator) -> Effects:
    """One other axis of its domain loses `ratio` of its excess, and the rest anything up to that."""
    others = [axis for domain in DOMAINS if own in domain for axis in domain if axis != own]
    parts = dict(zip(others, random.permutation([1.0, *random.random(len(others) - 1)]).tolist(), strict=True))
    effects = {axis: each.mean + excess * ratio * parts.get(axis, 0) for axis, each in AXES.items()}
    return effects | {own: AXES[own].mean + excess}


class Sample:
    """The items of one axis in one pass. Half of an item's frailty is its own, whatever is ablated."""

    def __init__(self, axis: str, items: int, random: np.random.Generator) -> None:
        self.axis, self.items, self.random = axis, items, random
        self.frailty = random.standard_normal(items)

    def scores(self, effects: Sequence[Effects]) -> Floats:
        """[condition, item]."""
        shape, spread = (len(effects), self.items), AXES[self.axis].by_item
        factors = np.exp(spread * (self.frailty + self.random.standard_normal(shape)) / 2**0.5 - spread**2 / 2)
        true = np.array([each[self.axis] for each in effects])[:, None]
        return BASELINE_NLL + true * factors + self.random.normal(0, ITEM_NOISE, shape)

    def measured(self, tested: Mapping[str, Floats], draws: Mapping[str, Effects], folds: int) -> AxisScores:
        """With each draw scored on its own fold of the items."""
        random = self.scores(list(draws.values()))
        random[np.arange(len(draws))[:, None] % folds != np.arange(self.items) % folds] = np.nan
        ids, lengths = list(map(str, range(self.items))), np.full(self.items, TOKENS)
        return AxisScores(
            scores={
                BASELINE.name: np.full(self.items, BASELINE_NLL),
                **tested,
                **dict(zip(draws, random, strict=True)),
            },
            ids=ids,
            groups=ids,
            tokens=lengths,
            size=lengths,
            cut=np.ones(self.items, bool),
            accuracy=False,
            chance=None,
            resamples=2000,
            seed=(self.axis,),
        )
