"""Atlas texts that suggest moves, and others, held back, that decide them."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np

from lesion.core.hashing import generator
from lesion.discovery.meter import Sample
from lesion.discovery.space import Space, Target

HELD_BACK = 0.4


@dataclass(frozen=True)
class Split:
    space: Space
    fitting: Sample
    held_back: Sample
    tokens: int
    """For each axis, in one step."""

    @staticmethod
    def of(space: Space, target: Target, tokens: int, seed: int) -> "Split":
        """An axis is split the same way for every target, so that they share baselines and first slopes."""
        fitting, held_back = [], []
        for axis in target.axes:
            texts = generator(space.seed, "search split", seed, axis).permutation(space.texts_of(axis)).tolist()
            held = leading(space, texts[: max(1, round(HELD_BACK * len(texts)))], tokens)
            held_back.append(held)
            fitting.append(texts[len(held) :][::-1] or held)
        return Split(space, fitting, held_back, tokens)

    def batch(self, step: int) -> Sample:
        """Fitting texts in rotation, so that each step sees fresh ones where there are enough."""
        counts = [len(leading(self.space, texts, self.tokens)) for texts in self.fitting]
        return [np.roll(texts, -step * n)[:n].tolist() for texts, n in zip(self.fitting, counts, strict=True)]

    def size(self, sample: Sample) -> int:
        return self.space.tokens(chain(*sample))


def leading(space: Space, texts: Sequence[int], tokens: float, least: int = 2) -> list[int]:
    """The first texts that come to about so many tokens."""
    lengths = np.array([space.lengths[text] for text in texts])
    return list(texts[: max(least, int((lengths.cumsum() - lengths / 2 <= tokens).sum()))])


def glimpse(sample: Sample) -> Sample:
    """A third of the texts: enough to drop a poor candidate."""
    return [texts[: -(-len(texts) // 3)] for texts in sample]
