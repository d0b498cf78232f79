"""Which registered conditions run on which items. Both the sweep and the verdict read it from here."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from lesion.audit.registration import family_name, shuffled_name
from lesion.core.conditions import BASELINE, Condition
from lesion.core.experts import from_json
from lesion.study.schema import Study

LOAD_MATCHED = "load_matched"


@dataclass(frozen=True)
class Comparison:
    """One domain's axes in one pass."""

    pass_name: str
    axes: list[str]
    subjects: dict[str, str]
    """Condition name to the axis that it is said to own."""
    conditions: list[Condition]


def comparisons(study: Study, registration: Mapping[str, Any]) -> Iterator[Comparison]:
    for name in study.passes:
        measured = study.axes_of(name)
        shuffled = registration["shuffled_families"] if name in study.passes_with(study.controls.shuffled) else {}
        for domain in study.domains.values():
            axes = [axis for axis in domain if axis in measured]
            owners = registration["families"] if study.controls.all_axes else axes
            subjects, experts = {}, {}
            for label, sets in ((family_name, registration["families"]), (shuffled_name, shuffled)):
                for axis in (axis for axis in owners if axis in sets):
                    subjects[label(axis)], experts[label(axis)] = axis, sets[axis]
            experts |= {
                draw: registration["null_draws"][draw] for each in subjects for draw in registration["null_of"][each]
            }
            if axes and subjects:
                yield Comparison(name, axes, subjects, _conditions(study, experts))


def load_comparisons(study: Study, registration: Mapping[str, Any]) -> Iterator[Comparison]:
    """Load-matched draws differ for each family, and run on its own axis only."""
    for name in study.passes_with(study.controls.load_matched):
        for axis, draws in registration["load_matched_draws"].items():
            if axis in study.axes_of(name):
                yield Comparison(name, [axis], {}, _conditions(study, draws))


def _conditions(study: Study, experts: Mapping[str, Any]) -> list[Condition]:
    return [BASELINE, *(Condition(name, from_json(each), study.operator) for name, each in experts.items())]
