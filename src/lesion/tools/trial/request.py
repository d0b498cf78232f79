"""What a user asks `lesion try` for."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from lesion.core.conditions import Condition
from lesion.core.errors import LesionError
from lesion.core.experts import Layout
from lesion.metrics.registry import find_metric
from lesion.tools.named_experts import named_experts


@dataclass(frozen=True)
class Request:
    mask: str | None = None
    inject: str | None = None
    zero: bool = False
    strength: float | None = None
    prompts: Sequence[str] = ()
    data: str | None = None
    column: str | None = None
    metrics: Sequence[str] = ()
    items: int = 100
    max_tokens: int | None = None
    max_new_tokens: int | None = None
    chat: bool | None = None
    temperature: float = 0.0
    seed: int = 0

    def __post_init__(self) -> None:
        if self.mask is not None and self.inject is not None:
            raise LesionError("Give --mask or --inject, and not both.")
        if self.zero and self.mask is None:
            raise LesionError("--zero changes how --mask works. Give --mask too.")
        if self.strength is not None and (self.inject is None or not math.isfinite(self.strength)):
            raise LesionError("--strength takes a finite number, and goes with --inject.")
        if not 0 <= self.temperature <= 10:
            raise LesionError("--temperature goes from 0 to 10.")
        if not self.prompts and self.data is None:
            raise LesionError("There is nothing to try the model on. Give --prompt TEXT or --data FILE.")
        if not all(prompt.strip() for prompt in self.prompts):
            raise LesionError("A --prompt is empty. Give some text.")
        if any("\ud800" <= character <= "\udfff" for prompt in self.prompts for character in prompt):
            raise LesionError("A --prompt is not valid text. Set the terminal's encoding to UTF-8.")
        if (self.metrics or self.column) and self.data is None:
            raise LesionError("--metric and --column describe a file. Give --data too.")
        for name in self.metrics:
            find_metric(name)

    def intervention(self, layout: Layout) -> Condition | None:
        if self.mask is not None:
            condition = Condition("these experts", named_experts(self.mask, layout), "zero" if self.zero else "mask")
        elif self.inject is None:
            return None
        elif self.strength is None:
            condition = Condition("these experts", named_experts(self.inject, layout), "inject")
        else:
            condition = Condition("these experts", named_experts(self.inject, layout), "favour", self.strength)
        return condition.checked(layout)
