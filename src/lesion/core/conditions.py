"""A family, a random draw, a dose step, a layer window and an injection are all one thing: a condition."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Literal

from lesion.core.errors import LesionError
from lesion.core.experts import ExpertSet, Layout

Operator = Literal["mask", "zero", "inject", "favour"]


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

    def at(self, layer: int) -> tuple[str, float, tuple[int, ...]] | None:
        """What happens in one layer. Conditions that agree here, and before, share their work."""
        members = self.experts.get(layer)
        return (self.operator, self.strength, tuple(members)) if members else None

    def checked(self, layout: Layout) -> "Condition":
        for layer, members in self.experts.items():
            if fault := OPERATORS[self.operator].fault(layout, members):
                raise LesionError(f"Cannot {self.operator} {self.name} in layer {layer}: {fault}. Name fewer experts.")
        return self


BASELINE = Condition("baseline")
