"""A family, a random draw, a dose step, a layer window and an injection are all one thing: a condition."""

from dataclasses import dataclass, field
from typing import Literal

from lesion.core.errors import LesionError
from lesion.core.experts import ExpertSet, Layout

Operator = Literal["mask", "zero", "inject", "favour"]
"""Never select; select as usual but drop the output; always select; raise in the ranking by `strength`."""


@dataclass(frozen=True)
class Condition:
    name: str
    experts: ExpertSet = field(default_factory=dict)
    operator: Operator = "mask"
    strength: float = 0.0

    def at(self, layer: int) -> tuple[str, float, tuple[int, ...]] | None:
        """What happens in one layer. Conditions that agree here, and before, share their work."""
        members = self.experts.get(layer)
        return (self.operator, self.strength, tuple(members)) if members else None

    def checked(self, layout: Layout) -> "Condition":
        find_fault = {"mask": layout.mask_fault, "inject": layout.force_fault}.get(self.operator)
        for layer, members in self.experts.items():
            if find_fault and (fault := find_fault(members)):
                raise LesionError(f"Cannot {self.operator} {self.name} in layer {layer}: {fault}. Name fewer experts.")
        return self


BASELINE = Condition("baseline")
