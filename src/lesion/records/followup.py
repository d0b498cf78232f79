"""The files of an experiment that was not registered."""

from typing import Annotated

from lesion.core.conditions import Condition, Operator
from lesion.records.base import PASS, Document, Record, Sealed
from lesion.records.sample import Unit
from lesion.records.verdict import Effect, Outcome

Settings = dict[str, int | float | str | list[int] | None]


class Step(Record):
    series: str
    at: int | str
    condition: str
    nulls: list[str] = []
    judged: bool = False


class Experiment(Sealed):
    """`plan.json`."""

    kind: str
    pass_name: str
    axes: list[str]
    family: str | None
    items: int | None
    """The first so many of each axis."""
    folds: int = 1
    settings: Settings
    conditions: dict[str, Condition]
    steps: list[Step]
    registration: str
    exploratory: bool = True


class Sample(Record):
    prompt: str
    baseline: str
    injected: str
    random: str


class Observation(Sealed):
    """`observed.json`: what an injection did to the routing, and to some generations."""

    mass: dict[str, dict[str, float]]
    """By axis and condition."""
    samples: list[Sample]


class StepResult(Record):
    series: str
    at: int | str
    outcome: Outcome | None
    """Corrected for the number of steps."""
    over_null: bool | None
    """Likewise."""
    worst_off_axis: str | None
    effects: dict[str, Effect]


class FollowUpResult(Document):
    """`result.json`."""

    kind: str
    exploratory: bool = True
    family: str | None
    on_axes: list[str]
    pass_name: Annotated[str, PASS]
    unit: Unit
    items: int
    operator: Operator
    settings: Settings
    steps: list[StepResult]
    smallest_modular: int | None = None
    smallest_specific: int | None = None
    full_effect_at: int | None = None
    acts_in: list[str] | None = None
    mass: dict[str, dict[str, float]] | None = None
    samples: list[Sample] | None = None

    def on_target(self, step: StepResult) -> Effect:
        """For a group, its weakest member's."""
        return min((step.effects[axis] for axis in self.on_axes), key=lambda each: each.effect)
