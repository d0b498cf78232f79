"""Search for one target's family.

Fitting texts suggest a run of toggles. Its first few are made only if exact ablation on held-back texts, which had no
part in the suggestion, finds the family better for it.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from lesion.core.hashing import generator
from lesion.core.requests import Floats
from lesion.discovery.guides import AblationGuide, GradientGuide, Guess, Guide, signs
from lesion.discovery.meter import Meter, Sample
from lesion.discovery.objective import Objective
from lesion.discovery.space import NOBODY, Members, Target
from lesion.discovery.split import Split, glimpse, leading
from lesion.families.atlas import ranking
from lesion.records.discovery import Measurement

START_PART, LEAST_START = 1 / 24, 6
"""Of the allowed experts. Effects add up far more than linearly, so a search that starts small stays small."""
CAUTION = 0.5
"""Standard errors by which a toggle is taken to be worse than its guess."""
PATIENCE, FAIR_TRIAL, MOST_STEPS = 4, 3, 60
"""Steps: failures in a row that end a search, those before it may give up, and the most it takes."""
LEAST_GAIN = 0.002
PARTS_SHARE = 0.12
"""Of the allowance, for restoring each member alone."""


class Search:
    def __init__(self, meter: Meter, target: Target, tokens: int, allowance: int, seed: int = 0) -> None:
        """`tokens` is the size of a sample for each axis, and `allowance` the most token passes to spend."""
        self.meter, self.space, self.target, self.allowance, self.seed = meter, meter.space, target, allowance, seed
        self.split = Split.of(self.space, target, tokens, seed)
        self.objective = Objective(len(target.on), self.space.selectivity, len(self.space.allowed))
        self.moves_tried = self.moves_kept = 0
        before = meter.spent
        self.members = self._best(self._starts(), glimpse(self.split.held_back))
        self.spent = meter.spent - before
        self.promise = float(self._scores([self.members], glimpse(self.split.held_back))[0])
        """The score of the starting set, on a few texts."""

    @property
    def score(self) -> float:
        return float(self._scores([self.members], self.split.held_back)[0])

    def run(self, reserve: int, may_give_up: bool = False) -> None:
        """Leaves enough of the allowance to measure the members' parts, and `reserve` sets on the held-back texts."""
        before = self.meter.spent
        limit = before - self.spent + self.allowance - reserve * self.split.size(self.split.held_back)
        self.meter.effects([self.members], self.split.held_back)
        self._climb(limit, may_give_up)
        if not (may_give_up and self._is_hopeless()):
            self._trim(limit)
        self.spent += self.meter.spent - before

    def parts(self) -> Floats:
        """[member, target axis], members in ascending order: the effect that is lost when one alone is restored."""
        effects = self.meter.effects(self._each_restored(), self._parts_sample(len(self.members)))
        return effects[0] - effects[1:]

    def measure(self, sets: Sequence[Members], glimpsed: bool = False) -> list[Measurement]:
        sample = glimpse(self.split.held_back) if glimpsed else self.split.held_back
        rows = self.meter.effects(sets, sample)
        return [self.target.measurement(len(members), row) for members, row in zip(sets, rows, strict=True)]

    def _climb(self, limit: int, may_give_up: bool) -> None:
        """Improve the family until nothing helps, or the meter would pass `limit`."""
        guide, reach, misses, refused = self._guide(), max(4, len(self.members) // 2), 0, set[int]()
        for step in range(1, MOST_STEPS + 1):
            closing = self._parts_cost(len(self.members) + reach + 1)
            if misses == PATIENCE or self.meter.spent + guide.cost(step) + self._check_cost() + closing > limit:
                return
            if may_give_up and step > FAIR_TRIAL and self._is_hopeless():
                return
            toggles = self._toggles(guide.guess(self.members, step), reach, refused)
            if made := self._try(toggles):
                reach, misses = max(4, 2 * made), 0
            else:
                refused.update(toggles[: max(1, len(toggles) // 4)])
                reach, misses = max(4, len(toggles) // 2), misses + 1

    def _trim(self, limit: int) -> None:
        """Drop members that do not pay their way, going by their exact parts."""
        while (size := len(self.members)) > 1:
            if self.meter.spent + 2 * self._parts_cost(size) + self._check_cost() > limit:
                return
            effects = self.meter.effects([self.members], self.split.held_back)[0]
            without = effects - np.pad(self.parts(), ((0, 0), (0, len(self.target.off))))
            gains = self.objective(without, size - 1) - self.objective(effects, size)
            if not self._try([sorted(self.members)[at] for at in ranking(gains)[: size - 1] if gains[at] > 0]):
                return

    def _is_hopeless(self) -> bool:
        (measured,) = self.measure([self.members])
        return measured.on_target < max(self.space.least_effect / 3, measured.worst_off_target)

    def _guide(self) -> Guide:
        if self.meter.probe.gradients:
            return GradientGuide(self.meter, self.split)
        random = generator(self.space.seed, "search trials", self.seed, self.target.name)
        return AblationGuide(self.meter, self.split, len(self.target.on), random)

    def _parts_sample(self, size: int) -> Sample:
        """Fitting texts of the target's axes: the more members, the fewer texts."""
        on = len(self.target.on)
        tokens = min(self.split.tokens, PARTS_SHARE * self.allowance / ((size + 2) * on))
        return [leading(self.space, texts, tokens, least=1) for texts in self.split.fitting[:on]]

    def _parts_cost(self, size: int) -> int:
        """At most, for any family up to this size."""
        return max((each + 2) * self.split.size(self._parts_sample(each)) for each in range(1, size + 1))

    def _each_restored(self) -> list[Members]:
        return [self.members, *(self.members - {expert} for expert in sorted(self.members))]

    def _starts(self) -> list[Members]:
        """The experts that the target uses more than the rest does, and those that it seems to need more."""
        on, size = len(self.target.on), max(LEAST_START, round(START_PART * self.space.allowed.sum()))
        shortest_parts = self.split.size([texts[:1] for texts in self.split.fitting[:on]])
        size = min(size, max(2, int(2 * PARTS_SHARE * self.allowance / shortest_parts)))
        load = np.stack([self.space.load(texts) for texts in self.split.fitting])
        starts = [self.space.first(ranking(load[:on].min(0) - load[on:].max(0)), size)]
        if self.meter.probe.gradients:
            need = np.stack([each.mean(0) for each in self.meter.slopes(NOBODY, self.split.batch(0))])
            starts.append(self.space.first(ranking(need[:on].mean(0) - 2 * need[on:].max(0).clip(min=0)), size // 2))
        return starts

    def _toggles(self, guess: Guess, most: int, refused: set[int]) -> list[int]:
        """The best toggle, then the best after that one, and so on, as if effects added up."""
        on, direction = len(self.target.on), signs(self.members, len(self.space.allowed))
        # Where ablating an expert seems to help another axis, that is mostly noise, and nothing to aim for.
        mean = np.concatenate([guess.mean[:on], guess.mean[on:].clip(min=0)])
        worse = np.where(np.arange(len(mean)) < on, -CAUTION, CAUTION / 2)[:, None] * guess.error
        change = (mean * direction + worse).T  # [expert, axis]
        members, effects = self.members, self.meter.effects([self.members], self.split.held_back)[0]
        is_open = self.space.allowed & ~np.isin(np.arange(len(direction)), list(refused))
        toggles: list[int] = []
        while len(toggles) < most:
            sizes = len(members) + direction.astype(int)
            gains = self.objective(effects + change, sizes) - self.objective(effects, len(members))
            useful = [int(x) for x in ranking(gains)[: (gains > LEAST_GAIN).sum()] if is_open[x] and sizes[x]]
            move = next(filter(None, (self._move(members, x, gains, is_open) for x in useful)), None)
            if not move:
                break
            toggles += move
            is_open[move] = False
            members, effects = members ^ frozenset(move), effects + change[move].sum(0)
        return toggles

    def _move(self, members: Members, expert: int, gains: Floats, is_open: NDArray[np.bool_]) -> list[int]:
        """The toggles that it takes to toggle this expert: a full family first lets its least useful member go."""
        if expert in members or self.space.admits(members, expert):
            return [expert]
        leaving = max((each for each in sorted(members) if is_open[each]), key=lambda each: gains[each], default=None)
        if leaving is None or gains[expert] + gains[leaving] <= LEAST_GAIN:
            return []
        return [leaving, expert] if self.space.admits(members - {leaving}, expert) else []

    def _try(self, toggles: Sequence[int]) -> int:
        """Make all of these toggles, the first half or the first quarter, or none. Returns how many."""
        counts = dict.fromkeys(-(-len(toggles) // part) for part in (1, 2, 4))
        candidates = [each for count in counts if count and (each := self.members ^ frozenset(toggles[:count]))]
        if not candidates:
            return 0
        self.moves_tried += len(candidates)
        challenger, before = self._best(candidates, glimpse(self.split.held_back)), self.members
        self.members = self._best([before, challenger], self.split.held_back)
        self.moves_kept += self.members != before
        return len(self.members ^ before)

    def _check_cost(self) -> int:
        return self.split.size(self.split.held_back) + 2 * self.split.size(glimpse(self.split.held_back))

    def _best(self, sets: Sequence[Members], sample: Sample) -> Members:
        return sets[int(self._scores(sets, sample).argmax())]

    def _scores(self, sets: Sequence[Members], sample: Sample) -> Floats:
        return self.objective(self.meter.effects(sets, sample), np.array([len(each) for each in sets]))
