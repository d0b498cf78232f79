"""`lesion confirm`: an exploratory lead as a study of its own, on items that have not been scored."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from lesion.audit.given import read_origin
from lesion.audit.lineage import origins_of, seen_in
from lesion.audit.sources import Request, read_sources
from lesion.core.errors import LesionError, suggest
from lesion.core.experts import ExpertSet, spans
from lesion.core.family_file import read_family
from lesion.families.selector import best
from lesion.followups.subject import Subject
from lesion.records.family import Origin
from lesion.records.registration import Registration
from lesion.store.folder import RunFolder
from lesion.study.schema import Study


def confirmation(
    parent: RunFolder,
    out: RunFolder,
    family: str,
    layers: Sequence[int] | None = None,
    size: int | None = None,
    given: Path | None = None,
    study_file: Path | None = None,
    remote_code: bool = False,
) -> Request:
    if out.path.resolve().is_relative_to(parent.path.resolve()):
        raise LesionError(f"A confirmation is a run of its own. Choose an --out that is not inside {parent.path}.")
    registration = parent.registered()
    targets = {axis: [axis] for axes in registration.study.domains.values() for axis in axes}
    targets |= registration.study.groups | registration.targets
    known = targets if given else registration.families
    if family not in known:
        raise LesionError(f"The run has no family {family!r}. {suggest(family, known)}")
    if given:
        experts, origin = registration.layout.resolve(read_family(given, registration.layout)), read_origin(given)
        origin = origin.model_copy(update={"history": [*origin.history, f"Read from {given.name}."]})
    else:
        experts = registration.families[family]
        origin = origins_of(parent, registration.study.selector({}), {family: experts})[family]
    history = list(origin.history)
    if size is not None:
        experts = _resized(parent, registration, family, targets[family], experts, size)
        history.append(f"Resized to {size} a layer.")
    if layers is not None:
        experts = _within(experts, layers)
        history.append(f"Limited to layers {spans(experts)}.")
    history.append(f"Tested on items that the run registered as {registration.hash[:12]} and its parents never scored.")
    seen = seen_in(parent, tests=True).union(origin.seen or ())
    study = _study(parent, family, targets[family], experts, study_file, remote_code)
    lead = Origin(exploratory=True, history=history, seen=sorted(seen))
    return replace(read_sources(study, out, parent), origins={family: lead}, avoid=seen)


def _resized(
    parent: RunFolder, registration: Registration, name: str, axes: list[str], experts: ExpertSet, size: int
) -> ExpertSet:
    """As `dose` does it."""
    if size < 1:
        raise LesionError("--size is the number of experts in each layer, so at least 1.")
    lead = registration.model_copy(update={"families": {name: experts}, "targets": {name: axes}})
    ranked = Subject(lead, parent.load_atlas(), name, pass_name="", items=None, draws=0).ranked()
    return best(registration.layout, ranked, size, registration.operator)


def _within(experts: ExpertSet, layers: Sequence[int]) -> ExpertSet:
    kept = {layer: members for layer, members in experts.items() if layer in layers}
    if not kept:
        raise LesionError(f"The family has no expert in those layers. It is in layers {spans(experts)}.")
    return kept


def _study(
    parent: RunFolder, family: str, axes: list[str], experts: ExpertSet, study_file: Path | None, remote_code: bool
) -> Study:
    """The parent's model, texts and rules, with one given family and only the passes that measure it."""
    record = parent.record()
    if study_file:
        study = Study.from_file(study_file)
    elif record.study_folder and Path(record.study_folder).is_dir():
        study = record.study.within(Path(record.study_folder))
    else:
        raise LesionError(f"{parent.path} does not lead to its corpora any more. Name its study file with --study.")
    domain, passes = set(study.domain_of(axes[0])), []
    for name in study.passes:
        compared = domain & set(study.axes_of(name))
        if compared & set(axes) and compared - set(axes):
            passes.append(name)
    load_matched = [name for name in study.passes_with(study.controls.load_matched) if name in passes]
    settings = study.model_dump() | {
        "revision": record.inputs.model.revision,
        "trust_remote_code": remote_code,
        "seeds": [],
        "hypotheses": [family],
        "groups": {} if axes == [family] else {family: axes},
        "families": {"given": {family: experts}},
        "controls": study.controls.model_dump() | {"load_matched": load_matched, "shuffled": False},
        "passes": {name: study.passes[name].model_dump() for name in passes},
    }
    return Study(**settings).within(study.folder)
