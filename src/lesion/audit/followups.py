"""The conditions of `dose`, `scan` and `inject`."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from lesion.audit.evaluation import Experiment
from lesion.audit.stored import load_atlas, selector_for
from lesion.core.conditions import Condition, Operator
from lesion.core.errors import LesionError, suggest
from lesion.core.experts import ExpertSet, Layout, from_json, spans
from lesion.families import nulls
from lesion.families import selector as families
from lesion.families.atlas import Atlas
from lesion.store.folder import RunFolder
from lesion.study.schema import Study
from lesion.study.section import FEWEST_ITEMS

CORE_SIXTEENTHS = (1, 2, 3, 4)


@dataclass
class Subject:
    """A registered family, and where to follow it up."""

    study: Study
    registration: Mapping[str, Any]
    atlas: Atlas
    axis: str
    pass_name: str
    items: int | None
    draws: int

    @property
    def family(self) -> ExpertSet:
        return from_json(self.registration["families"][self.axis])

    @property
    def selector(self) -> families.Selector:
        return selector_for(self.study, from_json(self.registration["critical"]))

    def experiment(self, kind: str, **settings: Any) -> Experiment:
        axes = [axis for axis in self.study.domain_of(self.axis) if axis in self.study.axes_of(self.pass_name)]
        return Experiment(kind, self.pass_name, axes, self.axis, self.items, settings)

    def preferences(self, values: Any) -> dict[int, list[int]]:
        selector = replace(self.selector, layers=list(self.family))
        return families.preferences(self.atlas, selector, values)

    def ranked(self) -> dict[int, list[int]]:
        """In each of its layers: the family's members, strongest first, and then the runners-up."""
        selector, atlas = self.selector, self.atlas
        known = self.axis in atlas.axes
        values = (
            families.scores(atlas, selector.method, selector.tied)[atlas.axes.index(self.axis)]
            if known
            else atlas.mass[0] * 0
        )
        order = self.preferences(values)
        return {
            layer: list(dict.fromkeys([*(e for e in order[layer] if e in members), *members, *order[layer]]))
            for layer, members in self.family.items()
        }

    def random_like(self, experts: ExpertSet, label: str, operator: Operator, strength: float = 0.0) -> list[Condition]:
        layout, seed = self.atlas.layout, self.study.seed
        drawn = []
        for draw in range(self.draws):
            # The family decides whether draws are tied, since a part of it can look tied by chance.
            orders = nulls.random_orders(layout, self.family, self.selector, seed, "size-matched", draw)
            pick = _forceable if operator == "inject" else families.fill
            chosen = {layer: sorted(pick(layout, orders[layer], len(members))) for layer, members in experts.items()}
            drawn.append(Condition(f"random:{label}:{draw}", chosen, operator, strength))
        return drawn


def subjects(
    folder: RunFolder, family: str | None, pass_name: str | None, items: int | None, draws: int | None
) -> list[Subject]:
    folder.require(folder.verdict)
    registration, atlas = folder.registered(), load_atlas(folder)
    study = Study(**registration["study"])
    if family is not None and family not in study.tested:
        raise LesionError(f"The run has no family {family!r}. {suggest(family, study.tested)}")
    if pass_name is not None and pass_name not in study.passes:
        raise LesionError(f"The run has no pass {pass_name!r}. {suggest(pass_name, study.passes)}")
    if (items is not None and items < FEWEST_ITEMS) or (draws is not None and not 2 <= draws <= 1000):
        raise LesionError(f"A follow-up needs at least {FEWEST_ITEMS} items, and 2 to 1000 random draws.")
    found = []
    for axis in [family] if family else study.tested:
        passes = [name for name in study.passes if axis in study.axes_of(name) and pass_name in (None, name)]
        passes.sort(key=lambda name: registration["items"][name][axis]["unit"] != "nats")
        if passes:
            found.append(
                Subject(study, registration, atlas, axis, passes[0], items, draws or study.controls.random_draws)
            )
    if not found:
        raise LesionError(f"Pass {pass_name!r} does not measure {family!r}. Choose another pass.")
    return found


def dose(subject: Subject, sizes: Sequence[int] | None = None) -> Experiment:
    layout, operator, ranked = subject.atlas.layout, subject.study.operator, subject.ranked()
    most = min(layout.experts - layout.active, *map(len, ranked.values()))
    if layout.active_groups < layout.groups:  # an unlucky order fills one group first, and random draws must fit too
        most = min(most, layout.experts - layout.groups * max(2, math.ceil(layout.active / layout.active_groups)))
    if sizes and not all(1 <= size <= most for size in sizes):
        raise LesionError(f"Sizes must be from 1 to {most} experts a layer: the router needs the rest.")
    own_size = max(map(len, subject.family.values()))
    chosen = sorted(set(sizes or [*(2**power for power in range(most.bit_length())), min(own_size, most), most]))
    experiment = subject.experiment("dose", sizes=chosen)
    shared = subject.preferences(subject.atlas.share(subject.selector.tied).min(0))
    core_sizes = sorted({min(most, max(1, layout.experts * part // 16)) for part in CORE_SIXTEENTHS})
    for series, order, steps in (("family", ranked, chosen), ("shared core", shared, core_sizes)):
        for size in steps:
            experts = families.best(layout, order, size)
            random = subject.random_like(experts, str(size), operator)
            experiment.add(
                series, size, Condition(f"{series}:{size}", experts, operator), random, judged=series == "family"
            )
    return experiment


def scan(subject: Subject, window: int = 1) -> Experiment:
    family, operator = subject.family, subject.study.operator
    if not 1 <= window <= len(family):
        raise LesionError(f"The window must be from 1 to {len(family)}, the number of layers that the family is in.")
    experiment, layers = subject.experiment("scan", window=window), list(family)
    for start in range(0, len(layers), window):
        part = {layer: family[layer] for layer in layers[start : start + window]}
        label = spans(part)
        experiment.add(
            "family",
            label,
            Condition(f"layers {label}", part, operator),
            subject.random_like(part, label, operator),
            True,
        )
    return experiment


def inject(subject: Subject, strength: float | None = None, count: int | None = None) -> Experiment:
    layout, family = subject.atlas.layout, subject.family
    if strength is not None and (count is not None or not np.isfinite(strength)):
        raise LesionError("--strength takes a finite number and favours the whole family, so it goes without --count.")
    if count is not None and not 1 <= count <= layout.active:
        raise LesionError(f"--count must be from 1 to {layout.active}: a token takes only that many experts.")
    operator: Operator = "inject" if strength is None else "favour"
    if strength is None:
        strongest = {layer: order[: len(family[layer])] for layer, order in subject.ranked().items()}
        family = {
            layer: sorted(_forceable(layout, order, count or layout.active)) for layer, order in strongest.items()
        }
    experiment = subject.experiment("inject", strength=strength, count=count)
    random = subject.random_like(family, "injected", operator, strength or 0.0)
    experiment.add("family", "injected", Condition("injected", family, operator, strength or 0.0), random)
    return experiment


def _forceable(layout: Layout, preference: Sequence[int], size: int) -> list[int]:
    chosen: list[int] = []
    for expert in preference:
        if len(chosen) < size and not layout.force_fault([*chosen, expert]):
            chosen.append(expert)
    return chosen
