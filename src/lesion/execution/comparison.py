"""The unit of every plan: some conditions on some axes of one pass."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from lesion.core.conditions import BASELINE, Condition
from lesion.families.nulls import fair_draws
from lesion.items.stored import Cases
from lesion.metrics.cases import Case
from lesion.store.scores import Scores


@dataclass(frozen=True)
class Block:
    """Each of these cases under each of these conditions, all on the same batches."""

    scores: Scores
    cases: Sequence[Case]
    conditions: Sequence[Condition]
    by_token: frozenset[str] = frozenset()
    """Conditions for which each token's NLL is kept."""
    prune: bool = False
    tested: frozenset[str] = frozenset()
    """Conditions whose scores never come from the cache."""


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
        """A block for each fold, so that every condition has the batches of the baseline that it is set against."""
        of_axes = [cases[self.pass_name, axis][: self.items] for axis in self.axes]
        return [
            Block(
                scores,
                [case for each in of_axes for case in each[fold :: self.folds]],
                self.conditions_on(fold),
                frozenset(by_token),
                tested=frozenset(self.conditions.keys() - self.fold_of.keys()),
            )
            for fold in range(self.folds)
        ]
