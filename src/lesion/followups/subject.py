"""A registered family, and the experiment that is being laid out for it."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from lesion.core.conditions import Condition, Operator
from lesion.core.errors import LesionError, suggest
from lesion.core.experts import ExpertSet
from lesion.core.requests import Floats
from lesion.families.atlas import Atlas
from lesion.families.methods import scores
from lesion.families.nulls import SIZE_MATCHED, Template, size_matched
from lesion.families.selector import Selector
from lesion.records.followup import Experiment, Settings, Step
from lesion.records.registration import Registration
from lesion.store.folder import RunFolder
from lesion.study.section import FEWEST_ITEMS


@dataclass
class Subject:
    registration: Registration
    atlas: Atlas
    name: str
    pass_name: str
    items: int | None
    draws: int
    conditions: dict[str, Condition] = field(default_factory=dict)
    steps: list[Step] = field(default_factory=list)

    @property
    def family(self) -> ExpertSet:
        return self.registration.families[self.name]

    @property
    def own(self) -> list[str]:
        return self.registration.targets[self.name]

    @property
    def selector(self) -> Selector:
        """For the family's own layers."""
        return replace(self.registration.study.selector(self.registration.critical), layers=list(self.family))

    def preferences(self, values: Floats) -> dict[int, list[int]]:
        return self.selector.preferences(self.atlas.layout, values)

    def ranked(self) -> dict[int, list[int]]:
        """In each of its layers: the family's members, strongest first, and then the runners-up."""
        selector, atlas = self.selector, self.atlas
        if set(self.own) < set(atlas.axes):
            order = self.preferences(scores(atlas, selector.method, selector.tied, self.own))
        else:
            order = self.preferences(np.zeros_like(atlas.mass[0]))
        return {
            layer: list(dict.fromkeys([*(e for e in order[layer] if e in members), *members, *order[layer]]))
            for layer, members in self.family.items()
        }

    def random_like(
        self, experts: ExpertSet, label: str, operator: Operator, strength: float = 0.0, avoid: Sequence[ExpertSet] = ()
    ) -> list[Condition]:
        selector, seed = replace(self.selector, operator=operator), self.registration.study.seed
        like = Template(self.atlas, selector, seed, self.name, self.own, experts, part_of=self.family)
        return [
            Condition(f"random:{label}:{draw}", size_matched(like, draw, avoid), operator, strength)
            for draw in range(self.draws)
        ]

    def add(self, series: str, at: int | str, condition: Condition, draws: list[Condition], judged: bool) -> None:
        self.conditions |= {each.name: each for each in (condition, *draws)}
        names = [each.name for each in draws]
        self.steps.append(Step(series=series, at=at, condition=condition.name, nulls=names, judged=judged))

    def experiment(self, kind: str, settings: Settings) -> Experiment:
        study, summaries = self.registration.study, self.registration.items[self.pass_name]
        axes = [axis for axis in study.domain_of(self.own[0]) if axis in summaries]
        items = min(min(summaries[axis].items, self.items or summaries[axis].items) for axis in axes)
        accuracy = summaries[axes[0]].unit == "accuracy"
        return Experiment(
            kind=kind,
            pass_name=self.pass_name,
            axes=axes,
            family=self.name,
            items=self.items,
            folds=SIZE_MATCHED.folds(self.draws, items, accuracy, study.controls.items_a_draw),
            settings=settings,
            conditions=self.conditions,
            steps=self.steps,
            registration=self.registration.hash,
        )


def subjects(
    folder: RunFolder, family: str | None, pass_name: str | None, items: int | None, draws: int | None
) -> list[Subject]:
    folder.require(folder.verdict)
    registration, atlas = folder.registered(), folder.load_atlas()
    study = registration.study
    if not registration.families:
        raise LesionError("The run registered no family, so there is none to follow up.")
    if family is not None and family not in registration.families:
        raise LesionError(f"The run has no family {family!r}. {suggest(family, registration.families)}")
    if pass_name is not None and pass_name not in study.passes:
        raise LesionError(f"The run has no pass {pass_name!r}. {suggest(pass_name, study.passes)}")
    if (items is not None and items < FEWEST_ITEMS) or (draws is not None and not 2 <= draws <= 1000):
        raise LesionError(f"A follow-up needs at least {FEWEST_ITEMS} items, and 2 to 1000 random draws.")
    draws = draws or len(next(iter(registration.null_of.values())))
    found = []
    for name in [family] if family else registration.families:
        units = {at: unit for at in study.passes if (unit := _unit(registration, name, at)) and pass_name in (None, at)}
        if units:
            found.append(
                Subject(registration, atlas, name, min(units, key=lambda at: units[at] != "nats"), items, draws)
            )
    if not found:
        raise LesionError(f"Pass {pass_name!r} does not measure {family!r}. Choose another pass.")
    return found


def _unit(registration: Registration, family: str, pass_name: str) -> str | None:
    """None if the pass does not compare the family's axes with others."""
    own, summaries = registration.targets[family], registration.items[pass_name]
    compared = [axis for axis in registration.study.domain_of(own[0]) if axis in summaries]
    return summaries[compared[0]].unit if set() < set(compared) & set(own) < set(compared) else None
