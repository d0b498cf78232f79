"""Choose which experts an axis can do without, from its atlas text alone.

A ranking judges each expert in the whole model. Once half are gone, tokens go elsewhere, and what an expert is worth
depends on who is left. So the best ranking is only the start. Each round estimates, under the current mask, the effect
of dropping each kept expert and of restoring each dropped one. It pairs them into swaps, and keeps the best swaps only
if exact ablation on other texts agrees.

L MoE layers, E experts.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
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
BROKEN_NATS, BREAKAGE_WEIGHT = 2.0, 0.25
"""An opening that costs this much more than the median one has broken the model, which outweighs any round's gain."""
EARLY = 1 / 3


class Swap(NamedTuple):
    estimate: float
    row: int
    drop: int
    restore: int


@dataclass(frozen=True)
class Texts:
    """As the probe numbers them."""

    fitting: list[list[int]]
    """A batch for each round, in turn."""
    checking: list[int]
    openings: list[int]

    @staticmethod
    def of(lengths: Mapping[int, int], openings: Sequence[int]) -> "Texts":
        """Every third text checks, until those are enough."""
        rows = list(lengths)
        checking = _batches(rows[::3], lengths, CHECKING_TOKENS)[0]
        fitting = _batches([row for row in rows if row not in checking], lengths, FITTING_TOKENS)
        return Texts(fitting, checking, list(openings))


def _batches(rows: list[int], lengths: Mapping[int, int], tokens: int) -> list[list[int]]:
    count = min(len(rows), -(-sum(lengths[row] for row in rows) // tokens))
    return [rows[start::count] for start in range(count)]


@dataclass(frozen=True)
class Checked:
    """A mask, and what exact ablation says of it."""

    dropped: Flags
    rise: float
    breakage: float
    """How far its worst opening is past `BROKEN_NATS`."""

    @property
    def loss(self) -> float:
        return self.rise + BREAKAGE_WEIGHT * self.breakage


@dataclass(frozen=True)
class Chosen:
    best: Checked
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
        checked = dict(zip(starts, self._check(list(starts.values())), strict=True))
        start = min(checked, key=lambda name: checked[name].loss)
        advance(1)
        current, history = checked[start], []
        step = max(1, round(FIRST_STEP * min(current.dropped.sum(), (~current.dropped).sum())))
        refuted = np.zeros_like(self.critical)
        for index in range(rounds if self.probe.gradients else 0):
            batch = self.texts.fitting[index % len(self.texts.fitting)]
            slopes = self.probe.slopes(as_experts(self.layout, current.dropped), batch)  # [text, L, E]
            swaps = self._swaps(current.dropped, slopes.mean(0), self.critical | refuted)
            if not swaps:
                break
            trials = self._try(current, swaps, step)
            best = min([current, *trials], key=lambda each: each.loss)
            if best is current:  # one of the first swaps is a mistake, and the same estimate would offer it again
                refuted |= trials[0].dropped != current.dropped
                step = max(1, step // 2)
            history.append(Round(swaps=int((best.dropped & ~current.dropped).sum()), rise=best.rise))
            current = best
            advance(1)
        return Chosen(current, start, checked[start].rise, history)

    def _try(self, current: Checked, swaps: list[Swap], step: int) -> list[Checked]:
        """A short step and a whole one."""
        whole = min(step, len(swaps))
        sizes = sorted({max(1, whole // SHORTER), whole})
        trials = self._check([_swapped(current.dropped, swaps[:size]) for size in sizes])
        if trials[-1].breakage > current.breakage:  # sinks are built in the first layers, so try the others alone
            late = [swap for swap in swaps if swap.row >= EARLY * len(self.layout.layers)]
            trials += self._check([_swapped(current.dropped, late[:step])])
        return trials

    def _check(self, masks: Sequence[Flags]) -> list[Checked]:
        sets, texts = [as_experts(self.layout, mask) for mask in masks], self.texts
        rises = self.probe.nll(sets, [*texts.checking, *texts.openings]) - self._baseline
        ordinary, openings = np.split(rises, [len(texts.checking)], axis=1)
        breakage = (openings.max(1) - np.median(openings, axis=1) - BROKEN_NATS).clip(min=0)
        return [Checked(*each) for each in zip(masks, ordinary.mean(1).tolist(), breakage.tolist(), strict=True)]

    @cached_property
    def _baseline(self) -> Floats:
        return self.probe.nll([{}], [*self.texts.checking, *self.texts.openings])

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
