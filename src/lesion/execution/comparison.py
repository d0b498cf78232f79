"""The unit of every plan: some conditions on some axes of one pass."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

from lesion.core.conditions import BASELINE, Condition, Mosaic, mosaics
from lesion.families.nulls import fair_draws
from lesion.items.stored import Cases
from lesion.metrics.cases import Case
from lesion.store.scores import Scores


@dataclass(frozen=True)
class Block:
    """Each of these cases under each of these conditions, all on the same batches."""

    scores: Scores
    cases: Sequence[Case]
    conditions: Sequence[Condition | Mosaic]
    by_token: frozenset[str] = frozenset()
    """Conditions for which each token's NLL is kept."""
    prune: bool = False
    tested: frozenset[str] = frozenset()
    """Conditions whose scores never come from the cache."""
    folds: Sequence[int] = ()
    """Each case's, if there are mosaics."""


@dataclass(frozen=True)
class Comparison:
    pass_name: str
    axes: list[str]
    conditions: Mapping[str, Condition]
    """All but the baseline."""
    draws_of: Mapping[str, list[str]] = field(default_factory=dict)
    """For each condition under test, the names of its random sets."""
    folds: int = 1
    items: int | None = None
    """The first so many of each axis."""

    @property
    def fold_of(self) -> dict[str, int]:
        """For each random set. Every other condition is scored on every item."""
        return {name: at % self.folds for draws in self.draws_of.values() for at, name in enumerate(draws)}

    @property
    def on_all_items(self) -> dict[str, Condition]:
        fold_of = self.fold_of
        return {name: each for name, each in self.conditions.items() if name not in fold_of}

    def conditions_on(self, fold: int) -> list[Condition]:
        """Fold f is every `folds`-th item, from item f on."""
        fold_of = self.fold_of
        return [BASELINE, *(each for name, each in self.conditions.items() if fold_of.get(name, fold) == fold)]

    def null_for(self, name: str) -> tuple[list[str], bool]:
        """The random sets to judge a condition against, and whether they are fair to it."""
        draws = self.draws_of[name]
        fair = fair_draws({draw: self.conditions[draw].experts for draw in draws}, self.conditions[name].experts)
        return fair or draws, bool(fair)

    def blocks(self, scores: Scores, cases: Cases, by_token: Iterable[str] = ()) -> list[Block]:
        """Every condition has the batches of the baseline that it is set against."""
        block = partial(Block, scores, by_token=frozenset(by_token), tested=frozenset(self.on_all_items))
        read, folds = [], []
        generated: dict[int, list[Case]] = {}
        for axis in self.axes:
            for at, case in enumerate(cases[self.pass_name, axis][: self.items]):
                if case.prompt is None:
                    read.append(case)
                    folds.append(at % self.folds)
                else:
                    generated.setdefault(at % self.folds, []).append(case)
        # Decoding has many conditions in one batch as it is.
        blocks = [block(each, self.conditions_on(fold)) for fold, each in generated.items()]
        return [block(read, self._rounds(), folds=folds), *blocks] if read else blocks

    def _rounds(self) -> Sequence[Condition | Mosaic]:
        """One for each pass over the items."""
        if self.folds == 1:
            return self.conditions_on(0)
        by_fold: list[list[Condition]] = [[] for _ in range(self.folds)]
        for name, fold in self.fold_of.items():
            by_fold[fold].append(self.conditions[name])
        return [BASELINE, *self.on_all_items.values(), *mosaics(by_fold)]
