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
from lesion.records.registration import Registration
from lesion.records.run import NamedModel
from lesion.store.documents import write_record
from lesion.store.folder import atlas_hash
from lesion.study.schema import Study


def choose(study: Study, atlas: Atlas, selector: Selector, given: Mapping[str, ExpertSet]) -> Families:
    targets = study.targets
    mapped = {name: axes for name, axes in targets.items() if set(axes) < set(atlas.axes)}
    chosen = selector.choose(atlas, {name: axes for name, axes in targets.items() if name not in given})
    controls = selector.choose(shuffled(atlas, study.seed), mapped) if study.controls.shuffled else {}
    return Families(targets, {name: given.get(name) or chosen[name] for name in targets}, controls)


def write_registration(run: Run) -> None:
    study, inputs, atlas = run.study, run.record.inputs, run.folder.load_atlas()
    selector = study.selector(run.survey.critical)
    families = choose(study, atlas, selector, inputs.given)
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
