"""Runs side by side."""

from collections.abc import Iterator, Sequence

from lesion.audit.conclusion import current_verdict
from lesion.core.errors import LesionError
from lesion.families.selector import jaccard
from lesion.records.answers import ComparedFamily, ComparedRuns, Flip, PassInBrief, Setting
from lesion.records.registration import Registration
from lesion.records.verdict import FamilyResult, Verdict
from lesion.store.folder import RunFolder


def compare_runs(folders: Sequence[RunFolder]) -> ComparedRuns:
    if len(folders) < 2:
        raise LesionError("Name at least two run folders to compare.")
    verdicts, registrations = [current_verdict(each) for each in folders], [each.registered() for each in folders]
    settings = [_settings(each) for each in registrations]
    names = dict.fromkeys(name for verdict in verdicts for name in verdict.families)
    families = {name: _family(name, verdicts, registrations) for name in names}
    values = {key: [each[key] for each in settings] for key in settings[0]}
    return ComparedRuns(
        runs=[str(folder.path) for folder in folders],
        differences={key: each for key, each in values.items() if any(value != each[0] for value in each)},
        same_items=all(_items(each) == _items(registrations[0]) for each in registrations),
        families=families,
        flipped=[flip for name, family in families.items() for flip in _flips(name, family)],
    )


def _family(name: str, verdicts: Sequence[Verdict], registrations: Sequence[Registration]) -> ComparedFamily:
    found = [verdict.families.get(name) for verdict in verdicts]
    experts = [each.families.get(name) for each in registrations]
    first = next(each for each in experts if each)
    passes = dict.fromkeys(at for each in found if each for at in each.passes)
    return ComparedFamily(
        verdict=[each.verdict if each else None for each in found],
        overlap_with_first=[jaccard(first, each) if each else None for each in experts],
        passes={at: [_in_brief(each, at) for each in found] for at in passes},
    )


def _in_brief(family: FamilyResult | None, pass_name: str) -> PassInBrief | None:
    if family is None or pass_name not in family.passes:
        return None
    return PassInBrief(**family.passes[pass_name].model_dump(include=set(PassInBrief.model_fields)))


def _flips(name: str, family: ComparedFamily) -> Iterator[Flip]:
    candidates = [Flip(family=name, pass_name=None, what="verdict", values=list(family.verdict))]
    for at, results in family.passes.items():
        for key in ("outcome", "point_rule", "ci_rule", "excess_rule"):
            values = [getattr(each, key) if each else None for each in results]
            candidates.append(Flip(family=name, pass_name=at, what=key, values=values))
    return (flip for flip in candidates if len(set(flip.values) - {None}) > 1)


def _settings(registration: Registration) -> dict[str, Setting]:
    study = registration.study
    return (
        registration.model.model_dump(exclude={"vocabulary", "eos_token_id"})
        | study.model_dump(include={"seed", "operator"})
        | study.families.model_dump(include={"method", "scope", "size", "layers"})
        | dict(study.rules)
    )


def _items(registration: Registration) -> dict[tuple[str, str], dict[str, str]]:
    return {(name, axis): each.fingerprints for name, axes in registration.items.items() for axis, each in axes.items()}
