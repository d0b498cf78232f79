"""Which experts are enough for an axis, and what keeping only those costs."""

from lesion.core.experts import ExpertSet
from lesion.records.base import Record, Sealed
from lesion.records.sample import Unit
from lesion.records.verdict import Effect


class Round(Record):
    swaps: int
    """0 if none of those proposed helped."""
    rise: float
    """In NLL on the checking texts, after the round."""


class Choice(Sealed):
    """`choice.json`: all that was decided on atlas text, before any test item was scored."""

    axis: str
    keep: int
    dropped: dict[str, ExpertSet]
    """By method: `swaps`, which is lesion's own, `frequency`, and where the engine shows single experts, `reap`."""
    start: str
    """The ranking that the swaps began from."""
    start_rise: float
    rounds: list[Round]
    breakage: float
    """Above 0 if some first token still ruins the text after it."""
    gradients: bool
    """Without them, no swaps are tried."""


class Cost(Record):
    """On one axis of one pass. Positive is worse, in either unit."""

    pass_name: str
    axis: str
    unit: Unit
    items: int
    baseline: float
    effects: dict[str, Effect]
    """By method."""
    random: list[float]
    """For each random choice."""
    over_swaps: dict[str, Effect]
    """How much more each other method loses than `swaps`, item by item."""


class Kept(Record):
    exploratory: bool = True
    axis: str
    on_axes: list[str]
    """The axis, or its group's members."""
    keep: int
    experts_per_layer: int
    remaining: ExpertSet
    experts: ExpertSet
    """Those to drop, so that this document serves as a family's file."""
    choice: Choice
    costs: list[Cost]
