"""What `lesion try` found."""

from lesion.core.conditions import Operator
from lesion.core.experts import ExpertSet
from lesion.records.base import Record
from lesion.records.sample import Unit


class Generation(Record):
    prompt: str
    baseline: str
    intervened: str | None


class Measure(Record):
    metric: str
    unit: Unit
    items: int
    groups: int
    cut: int
    """Items that were longer than `max_tokens`."""
    left_out: dict[str, int]
    baseline: float
    intervened: float | None = None
    change: float | None = None
    """Intervened minus baseline, so a loss of accuracy is negative."""
    interval: tuple[float, float] | None = None
    """95%, paired, over groups of items. None if there are too few."""
    failures: dict[str, dict[str, int]] = {}
    """By condition, the answers that were unparsed, cut off or timed out."""


class GateShare(Record):
    """The experts' share of the gate weight in their layers. A forced expert may get next to none."""

    baseline: float
    intervened: float


class Trial(Record):
    exploratory: bool = True
    model: str
    dtype: str
    operator: Operator | None
    strength: float | None
    experts: ExpertSet
    gate_share: GateShare | None
    generations: list[Generation]
    measures: list[Measure]
    other_metrics: list[str]
    """Those that the file could be graded by, and was not."""
    notes: list[str]
