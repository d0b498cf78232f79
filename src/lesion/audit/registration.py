"""Decide the families and every control, and write them down before the first test."""

from collections.abc import Mapping

from lesion.analysis.routing import profile
from lesion.audit.design import Families, PassSize, design
from lesion.core.experts import ExpertSet, from_pairs, pairs, size_of
from lesion.execution.run import Run
from lesion.families.atlas import Atlas
from lesion.families.selector import Selector, shuffled, stability
from lesion.items.roles import marks
from lesion.records.family import FamilyNotes, Origin
from lesion.records.registration import Registration, Survey
from lesion.records.run import NamedModel
from lesion.store.documents import write_record
from lesion.store.folder import atlas_hash
from lesion.study.schema import Study


def choose(study: Study, atlas: Atlas, survey: Survey, given: Mapping[str, ExpertSet]) -> Families:
    targets, selector = study.targets, study.selector(survey.critical)
    if study.searches:
        found = survey.discovery.families if survey.discovery else {}
        control = survey.shuffled_discovery.families if survey.shuffled_discovery else {}
        targets |= {name: family.axes for name, family in found.items()}
        tested = {name: given.get(name) or found[name].experts for name in targets}
        return Families(targets, tested, {name: family.experts for name, family in control.items()})
    mapped = {name: axes for name, axes in targets.items() if set(axes) < set(atlas.axes)}
    chosen = selector.choose(atlas, {name: axes for name, axes in targets.items() if name not in given})
    controls = selector.choose(shuffled(atlas, study.seed), mapped) if study.controls.shuffled else {}
    return Families(targets, {name: given.get(name) or chosen[name] for name in targets}, controls)


def write_registration(run: Run) -> None:
    study, inputs, atlas = run.study, run.record.inputs, run.folder.load_atlas()
    selector = study.selector(run.survey.critical)
    families = choose(study, atlas, run.survey, inputs.given)
    sizes = {
        name: PassSize(
            min(summary.items for summary in inputs.items[name].values()),
            any(summary.unit == "accuracy" for summary in inputs.items[name].values()),
        )
        for name in study.passes
    }
    registration = Registration(
        model=NamedModel(name=study.model, **dict(inputs.model)),
        layout=run.record.layout,
        study=study,
        operator=study.operator,
        rules=study.rules,
        atlas_hash=atlas_hash(atlas),
        family_notes=_notes(run, atlas, selector, families),
        items=inputs.items,
        **dict(run.survey),
        **dict(design(study, atlas, selector, families, sizes)),
    )
    write_record(run.folder.registration, registration)


def _notes(run: Run, atlas: Atlas, selector: Selector, families: Families) -> dict[str, FamilyNotes]:
    inputs = run.record.inputs
    if run.survey.discovery:
        stable = {
            name: each.second_seed.jaccard for name, each in run.survey.discovery.families.items() if each.second_seed
        }
    else:
        ranked = {name: axes for name, axes in families.targets.items() if name not in inputs.given}
        stable = stability(atlas, selector, ranked, run.study.seed)
    notes = {}
    for name, experts in families.tested.items():
        origin = inputs.origins.get(name, Origin())
        notes[name] = FamilyNotes(
            axes=families.targets[name],
            given=name in inputs.given,
            size=size_of(experts),
            critical_members=from_pairs(pairs(experts) & pairs(selector.critical)),
            stability=stable.get(name),
            exploratory=origin.exploratory,
            history=origin.history,
            picked_on=_picked_on(run, origin),
            **dict(profile(atlas, families.targets[name], experts, selector.tied)),
        )
    return notes


def _picked_on(run: Run, origin: Origin) -> dict[str, int] | None:
    if origin.seen is None:
        return None if origin.exploratory else {}
    seen, study = set(origin.seen), run.study
    counts = {
        name: sum(bool(marks(case.item) & seen) for axis in study.axes_of(name) for case in run.cases[name, axis])
        for name in study.passes
    }
    return {name: count for name, count in counts.items() if count}
