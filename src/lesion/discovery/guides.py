"""Guess what toggling each expert would do: from gradients, or else from ablating many sets near the family.

A axes, X experts, K trials.
"""

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from lesion.core.requests import Floats
from lesion.discovery.meter import SLOPE_PASSES, Meter
from lesion.discovery.space import Members
from lesion.discovery.split import Split, glimpse

MEMORY = 0.5
"""The weight that earlier evidence keeps, each time the family changes."""
TRIALS, TOGGLES, REMEMBERED_STEPS = 32, 6, 8
MISFIT = 0.3
"""Effects do not simply add up: this part of a trial's result is taken for noise."""


@dataclass(frozen=True)
class Guess:
    """[A, X]: how much higher the NLL is with an expert ablated than without, the rest of the family as it is."""

    mean: Floats
    error: Floats


class Guide(Protocol):
    def cost(self, step: int) -> int: ...

    def guess(self, members: Members, step: int) -> Guess: ...


def signs(members: Members, experts: int) -> Floats:
    """[X]: 1 where a toggle ablates, and -1 where it restores."""
    return np.where(np.isin(np.arange(experts), list(members)), -1.0, 1.0)


class GradientGuide:
    def __init__(self, meter: Meter, split: Split) -> None:
        self.meter, self.split = meter, split
        self.members: Members | None = None
        self.seen: set[int] = set()
        self.weight, self.total, self.variance = 0.0, np.zeros(()), np.zeros(())

    def cost(self, step: int) -> int:
        return SLOPE_PASSES * self.split.size(self.split.batch(step))

    def guess(self, members: Members, step: int) -> Guess:
        if members != self.members:
            self.members, self.seen = members, set()
            self.weight, self.total = MEMORY * self.weight, MEMORY * self.total
            self.variance = MEMORY**2 * self.variance
        sample = self.split.batch(step)
        texts = {text for texts in sample for text in texts}
        if not texts <= self.seen:
            self.seen |= texts
            slopes = self.meter.slopes(members, sample)
            self.weight += 1
            self.total = self.total + np.stack([each.mean(0) for each in slopes]) * signs(members, slopes[0].shape[1])
            self.variance = self.variance + np.stack([each.var(0) / max(1, len(each) - 1) for each in slopes])
        return Guess(self.total / self.weight, np.sqrt(self.variance) / self.weight)


@dataclass(frozen=True)
class Trials:
    design: Floats
    """[K, X]: 1 for an expert that the trial ablated beside the family, and -1 for one that it restored."""
    change: Floats
    noise: Floats
    """[K, A] each: the change in effect, and its variance."""
    members: Members


class AblationGuide:
    """Group testing, read by Bayesian linear regression. Before any trial, an expert matters as much as it is used."""

    def __init__(self, meter: Meter, split: Split, on_axes: int, random: np.random.Generator) -> None:
        self.meter, self.split, self.on_axes, self.random = meter, split, on_axes, random
        self.load = np.stack([meter.space.load(texts) for texts in split.fitting])  # [A, X]
        self.history: list[Trials] = []
        self.latest = Guess(self.load, self.load)

    def cost(self, step: int) -> int:
        return (TRIALS + 2) * self.split.size(glimpse(self.split.batch(step)))

    def guess(self, members: Members, step: int) -> Guess:
        sets, direction = self._trials(members), signs(members, self.load.shape[1])
        design = np.zeros((len(sets), len(direction)))
        for row, trial in zip(design, sets, strict=True):
            row[list(trial ^ members)] = 1
        rises = self.meter.rises([members, *sets], glimpse(self.split.batch(step)))
        changes = [each[1:] - each[0] for each in rises]  # for each axis, [K, text]
        change = np.stack([each.mean(1) for each in changes], 1)
        sampling = np.array([each.var(1).mean() / max(1, each.shape[1] - 1) for each in changes])
        noise = sampling + MISFIT**2 * np.mean(change**2, 0) + np.zeros_like(change)
        self.history = [*self.history[1 - REMEMBERED_STEPS :], Trials(design * direction, change, noise, members)]
        self.latest = self._posterior(members)
        return self.latest

    def _trials(self, members: Members) -> list[Members]:
        """Each restores a few members, or ablates a few experts that might well help."""
        space, on = self.meter.space, self.on_axes
        hope = self.latest.mean[:on].mean(0) - self.latest.mean[on:].max(0) + 2 * self.latest.error[:on].mean(0)
        hopeful = [int(x) for x in np.argsort(-hope, kind="stable") if space.allowed[x] and x not in members]
        restoring = min(len(members), TRIALS // 2)
        adding = TRIALS - restoring
        hopeful = hopeful[: min(TOGGLES * adding, max(adding, len(hopeful) // 3))]
        shuffled = self.random.permutation(sorted(members)).tolist()
        sets = [members - set(shuffled[start::restoring]) for start in range(restoring)]
        shuffled = self.random.permutation(hopeful).tolist()
        for start in range(min(adding, len(hopeful))):
            trial = members
            for expert in shuffled[start::adding]:
                # Only the router limits a trial: a full family must still learn who could replace a member.
                if space.admits(space.in_layer_of(trial, expert), expert):
                    trial |= {expert}
            sets.append(trial)
        return sets

    def _posterior(self, members: Members) -> Guess:
        design = np.concatenate([trials.design for trials in self.history])  # [K, X]
        change = np.concatenate([trials.change for trials in self.history])
        # A trial says less the further the family has moved since.
        noise = np.concatenate(
            [each.noise * (1 + 8 * len(each.members ^ members) / len(each.members | members)) for each in self.history]
        )
        means, errors = [], []
        for load, seen, variance in zip(self.load, change.T, noise.T, strict=True):
            expected = design @ load
            prior = load * max(0.0, expected @ seen / (expected @ expected + 1e-12))
            residual = seen - design @ prior
            spread = load**2 * (residual @ residual) / ((design**2 @ load**2).sum() + 1e-12)  # [X]
            gain = np.linalg.solve((design * spread) @ design.T + np.diag(variance + 1e-12), design * spread)  # [K, X]
            means.append(prior + residual @ gain)
            errors.append(np.sqrt((spread * (1 - (gain * design).sum(0))).clip(min=0)))
        return Guess(np.stack(means), np.stack(errors))
