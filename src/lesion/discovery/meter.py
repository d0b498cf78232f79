"""Ask the probe nothing twice, and count what is asked."""

from collections.abc import Callable, Sequence
from itertools import chain

import numpy as np

from lesion.core.requests import Floats
from lesion.discovery.probe import Probe
from lesion.discovery.space import NOBODY, Members, Space

SLOPE_PASSES = 3
"""What a token's slopes count for: the forward pass, the backward pass, and the runners-up's outputs."""

Sample = Sequence[Sequence[int]]
"""Some atlas texts for each of some axes."""


class Meter:
    def __init__(self, probe: Probe, space: Space, advance: Callable[[float], None]) -> None:
        self.probe, self.space, self.advance = probe, space, advance
        self.spent = 0
        self._nll: dict[Members, dict[int, float]] = {}
        self._intact_slopes: dict[int, Floats] = {}

    @property
    def sets_ablated(self) -> int:
        return len(self._nll.keys() - {NOBODY})

    def effects(self, sets: Sequence[Members], sample: Sample) -> Floats:
        """[set, axis]: the mean rise in NLL."""
        return np.stack([rises.mean(1) for rises in self.rises(sets, sample)], 1)

    def rises(self, sets: Sequence[Members], sample: Sample) -> list[Floats]:
        """For each axis, [set, text]."""
        everyone = [NOBODY, *sets]
        # Sets that lack the same texts go together, so that the engine shares the layers in which they agree.
        for texts, together in self._missing(everyone, sample).items():
            answers = self.probe.nll([self.space.as_set(members) for members in together], list(texts))
            for members, row in zip(together, answers.tolist(), strict=True):
                self._nll.setdefault(members, {}).update(zip(texts, row, strict=True))
            self._charge(len(together) * self.space.tokens(texts))
        tables = [np.array([[self._nll[members][text] for text in texts] for members in everyone]) for texts in sample]
        return [table[1:] - table[0] for table in tables]

    def cost(self, sets: Sequence[Members], sample: Sample) -> int:
        missing = self._missing([NOBODY, *sets], sample)
        return sum(len(together) * self.space.tokens(texts) for texts, together in missing.items())

    def slopes(self, under: Members, sample: Sample) -> list[Floats]:
        """For each axis, [text, expert]."""
        known = {} if under else self._intact_slopes  # every target starts from the intact model's
        if texts := [text for text in chain(*sample) if text not in known]:
            answers = self.probe.slopes(self.space.as_set(under), texts)
            known.update(zip(texts, answers.reshape(len(texts), -1), strict=True))
            self._charge(SLOPE_PASSES * self.space.tokens(texts))
        return [np.stack([known[text] for text in texts]).astype(np.float64) for texts in sample]

    def _missing(self, sets: Sequence[Members], sample: Sample) -> dict[tuple[int, ...], list[Members]]:
        missing: dict[tuple[int, ...], list[Members]] = {}
        for members in dict.fromkeys(sets):
            if texts := tuple(text for text in chain(*sample) if text not in self._nll.get(members, ())):
                missing.setdefault(texts, []).append(members)
        return missing

    def _charge(self, token_passes: int) -> None:
        self.spent += token_passes
        self.advance(token_passes)
