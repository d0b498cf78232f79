"""Choose which experts an axis can do without, from its atlas text alone.

A ranking judges each expert in the whole model. Once half are gone, tokens go elsewhere, and what an expert is worth
depends on who is left. So the best ranking is only the start. Each round estimates, under the current mask, the effect
of dropping each kept expert and of restoring each dropped one. It pairs them into swaps, and keeps the best swaps only
if exact ablation on other texts agrees.

L MoE layers, E experts.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from lesion.core.experts import Layout
from lesion.core.removal import Flags, as_experts, lowest
from lesion.core.requests import Floats
from lesion.discovery.probe import Probe
from lesion.records.keeping import Round

FITTING_TOKENS, CHECKING_TOKENS = 8192, 4096
"""The most in one round."""
FIRST_STEP = 1 / 12
"""The part of the kept or the dropped experts, whichever are fewer, that a round may swap at first."""
SHORTER = 3
"""A step this many times shorter is tried too."""
LARGEST_SLOPE = 0.3
"""For one token. A few have slopes a thousand times the others', and would decide every estimate."""


class Swap(NamedTuple):
    estimate: float
    row: int
    drop: int
    restore: int


@dataclass(frozen=True)
class Texts:
    """Rows of the atlas."""

    fitting: list[list[int]]
    """A batch for each round, in turn."""
    checking: list[int]

    @staticmethod
    def of(lengths: Mapping[int, int]) -> "Texts":
        """Every third text checks, until those are enough."""
        rows = list(lengths)
        checking = _batches(rows[::3], lengths, CHECKING_TOKENS)[0]
        return Texts(_batches([row for row in rows if row not in checking], lengths, FITTING_TOKENS), checking)


def _batches(rows: list[int], lengths: Mapping[int, int], tokens: int) -> list[list[int]]:
    count = min(len(rows), -(-sum(lengths[row] for row in rows) // tokens))
    return [rows[start::count] for start in range(count)]


@dataclass(frozen=True)
class Chosen:
    dropped: Flags
    start: str
    start_rise: float
    rounds: list[Round]


@dataclass(frozen=True)
class Chooser:
    probe: Probe
    layout: Layout
    texts: Texts
    critical: Flags
    """Never dropped."""

    def ranked(self, worth: Floats, keep: int) -> Flags:
        """[L, E]: the experts that a ranking drops."""
        return lowest(self.layout, worth, self.layout.experts - keep, last=self.critical)

    def choose(self, starts: Mapping[str, Flags], rounds: int, advance: Callable[[float], None]) -> Chosen:
        baseline, *losses = self._nll([np.zeros_like(self.critical), *starts.values()])
        start_loss, start = min(zip(losses, starts, strict=True))
        advance(1)
        loss, dropped, history = start_loss, starts[start], []
        step = max(1, round(FIRST_STEP * min(dropped.sum(), (~dropped).sum())))
        refuted = np.zeros_like(dropped)
        for index in range(rounds if self.probe.gradients else 0):
            batch = self.texts.fitting[index % len(self.texts.fitting)]
            slopes = self.probe.slopes(as_experts(self.layout, dropped), batch)  # [text, L, E]
            swaps = self._swaps(dropped, slopes.mean(0), self.critical | refuted)[:step]
            if not swaps:
                break
            sizes = sorted({len(swaps), max(1, len(swaps) // SHORTER)})
            trials = [_swapped(dropped, swaps[:size]) for size in sizes]
            tried = self._nll(trials)
            best, made = int(np.argmin(tried)), 0
            if tried[best] < loss:
                loss, dropped, made = tried[best], trials[best], sizes[best]
            else:  # one of the most promising swaps is a mistake, and the same estimate would offer it again
                refuted |= trials[0] != dropped
                step = max(1, step // 2)
            history.append(Round(swaps=made, rise=loss - baseline))
            advance(1)
        return Chosen(dropped, start, start_loss - baseline, history)

    def _nll(self, masks: Sequence[Flags]) -> list[float]:
        sets = [as_experts(self.layout, mask) for mask in masks]
        return [float(row.mean()) for row in self.probe.nll(sets, self.texts.checking)]

    def _swaps(self, dropped: Flags, effects: Floats, fixed: Flags) -> list[Swap]:
        """Those that should help, best first. Each stays within a routing group, so that the counts stay equal."""
        found = []
        for row, effect in enumerate(effects):
            for group in np.split(np.arange(self.layout.experts), self.layout.groups):
                free = [int(each) for each in group[np.argsort(effect[group], kind="stable")] if not fixed[row, each]]
                kept, gone = [e for e in free if not dropped[row, e]], [e for e in free if dropped[row, e]]
                for drop, restore in zip(kept, gone, strict=False):
                    found.append(Swap(float(effect[drop] + effect[restore]), row, drop, restore))
        return sorted(swap for swap in found if swap.estimate < 0)


def _swapped(dropped: Flags, swaps: Sequence[Swap]) -> Flags:
    changed = dropped.copy()
    for swap in swaps:
        changed[swap.row, swap.drop], changed[swap.row, swap.restore] = True, False
    return changed
