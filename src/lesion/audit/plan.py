"""Which conditions run on which items. The dry run, the sweep and the verdict all read it from here."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from lesion.core.conditions import Condition
from lesion.core.experts import ExpertSet
from lesion.execution.comparison import Comparison
from lesion.records.registration import Design
from lesion.store.folder import RunFolder
from lesion.store.scores import Scores
from lesion.study.schema import Study


def family_name(target: str) -> str:
    return f"family:{target}"


def shuffled_name(target: str) -> str:
    return f"shuffled:{target}"


@dataclass(frozen=True)
class Part:
    comparison: Comparison
    targets: Mapping[str, str]
    """For each condition under test, the axis or group that it is said to own."""
    null: str | None = None
    """The further null that this part is for."""

    def scores(self, folder: RunFolder) -> Scores:
        return folder.control(self.null) if self.null else folder.scores


def plan(study: Study, design: Design) -> list[Part]:
    return [*_tests(study, design), *_further_nulls(study, design)]


def _tests(study: Study, design: Design) -> Iterator[Part]:
    """One for each domain in each pass."""
    for name in study.passes:
        kinds = [(family_name, design.families)]
        if name in study.passes_with(study.controls.shuffled):
            kinds.append((shuffled_name, design.shuffled_families))
        for domain in study.domains.values():
            axes = [axis for axis in domain if axis in study.axes_of(name)]
            owners = [target for target, own in design.targets.items() if set() < set(own) & set(axes) < set(axes)]
            targets, experts = {}, {}
            for label, sets in kinds:
                for target in design.targets if study.controls.all_axes else owners:
                    if target in sets:
                        targets[label(target)], experts[label(target)] = target, sets[target]
            draws_of = {condition: design.null_of[condition] for condition in targets}
            experts |= {draw: design.null_draws[draw] for draws in draws_of.values() for draw in draws}
            if axes and targets:
                conditions = _conditions(study, experts)
                yield Part(Comparison(name, axes, conditions, draws_of, design.null_folds[name]), targets)


def _further_nulls(study: Study, design: Design) -> Iterator[Part]:
    """Their draws differ for each family, and run on its own axes only."""
    for null, drawn in design.further_nulls.items():
        for name, folds in drawn.folds.items():
            for target, draws in drawn.draws.items():
                if axes := [axis for axis in design.targets[target] if axis in study.axes_of(name)]:
                    family = family_name(target)
                    comparison = Comparison(name, axes, _conditions(study, draws), {family: list(draws)}, folds)
                    yield Part(comparison, {family: target}, null)


def _conditions(study: Study, experts: Mapping[str, ExpertSet]) -> dict[str, Condition]:
    return {name: Condition(name, each, study.operator) for name, each in experts.items()}
