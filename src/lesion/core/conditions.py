"""A family, a random draw, a dose step, a layer window and an injection are all one thing: a condition."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Literal

from lesion.core.errors import LesionError
from lesion.core.experts import ExpertSet, Layout

Operator = Literal["mask", "zero", "inject", "favour"]
LayerChange = tuple[Operator, float, tuple[int, ...]]


@dataclass(frozen=True)
class Operation:
    description: str
    fault: Callable[[Layout, Collection[int]], str | None] = lambda layout, members: None
    """Why one layer cannot apply it to these experts, if it cannot."""


OPERATORS: dict[Operator, Operation] = {
    "mask": Operation("made unselectable at the router, with the top k taken among the rest", Layout.mask_fault),
    "zero": Operation("routed as usual, with their output dropped"),
    "inject": Operation("always selected", Layout.force_fault),
    "favour": Operation("raised in the router's ranking"),
}


@dataclass(frozen=True)
class Condition:
    name: str
    experts: ExpertSet = field(default_factory=dict)
    operator: Operator = "mask"
    strength: float = 0.0
    """For `favour`, in standard deviations of a token's scores."""

    def at(self, layer: int) -> LayerChange | None:
        """What happens in one layer. Conditions that agree here, and before, share their work."""
        members = self.experts.get(layer)
        return (self.operator, self.strength, tuple(members)) if members else None

    def on(self, fold: int) -> "Condition":
        return self

    def checked(self, layout: Layout) -> "Condition":
        for layer, members in self.experts.items():
            if fault := OPERATORS[self.operator].fault(layout, members):
                raise LesionError(f"Cannot {self.operator} {self.name} in layer {layer}: {fault}. Name fewer experts.")
        return self


BASELINE = Condition("baseline")
IDLE = Condition("idle")
"""For a fold of a mosaic whose scores nobody wants."""


@dataclass(frozen=True)
class Mosaic:
    """A condition for each fold of a batch's texts. Many conditions on a few texts each then take one large pass."""

    folds: tuple[Condition, ...]

    @property
    def name(self) -> str:
        return " ".join(each.name for each in self.folds)

    def at(self, layer: int) -> tuple[LayerChange | None, ...] | None:
        changes = tuple(each.at(layer) for each in self.folds)
        return changes if any(changes) else None

    def on(self, fold: int) -> Condition:
        return self.folds[fold]


def mosaics(by_fold: Sequence[Sequence[Condition]]) -> list[Mosaic]:
    """The first condition of every fold, then the second, and so on."""
    return [Mosaic(each) for each in zip_longest(*by_fold, fillvalue=IDLE)]
