"""From the registration and the stored scores to the verdict. Needs no model."""

from collections.abc import Iterator, Mapping

from lesion.analysis import verdicts
from lesion.analysis.routing import summarize
from lesion.audit.passes import JudgedPasses, judge_passes
from lesion.families.selector import overlap
from lesion.records.registration import Registration
from lesion.records.verdict import AtlasResult, Change, EarlierVerdict, FamilyResult, Verdict, VerdictName
from lesion.store.documents import read_record
from lesion.store.folder import RunFolder, current

ITEMS_TO_PUBLISH = 80


def conclude(folder: RunFolder) -> Verdict:
    registration, atlas = folder.registered(), folder.load_atlas()
    study, judged = registration.study, judge_passes(folder)
    replicates = {seed: judge_passes(folder.replicate(seed)) for seed in study.seeds}
    families = {name: _family(registration, name, judged, replicates) for name in registration.families}
    sizes = [summary.items for name in study.passes for summary in registration.items[name].values()]
    earlier = folder.earlier(folder.verdict)
    return Verdict(
        registration=registration.hash,
        model=registration.model,
        operator=registration.operator,
        rules=registration.rules,
        families=families,
        critical=registration.critical,
        critical_use=registration.critical_use,
        discovery=registration.discovery,
        passes=judged.axes,
        negative_controls=judged.negative_controls,
        outliers=judged.outliers,
        too_small_to_publish=min(sizes) < ITEMS_TO_PUBLISH,
        atlas=AtlasResult(
            **dict(summarize(atlas, study.domains, study.seed)),
            family_overlap=overlap(registration.families),
            causal=registration.causal,
            redone=folder.redone_atlas.exists(),
        ),
        changes=list(_changes(read_record(earlier, EarlierVerdict), families)) if earlier else None,
    )


def write_verdict(folder: RunFolder) -> None:
    folder.write_result(folder.verdict, conclude(folder))


def current_verdict(folder: RunFolder) -> Verdict:
    return current(folder.require(folder.verdict), Verdict, lambda: conclude(folder))


def _family(
    registration: Registration, name: str, judged: JudgedPasses, replicates: Mapping[int, JudgedPasses]
) -> FamilyResult:
    passes = judged.families[name]
    verdict, flips = _verdict(passes), verdicts.flips(passes)
    by_seed: dict[int, VerdictName | None] = {registration.study.seed: verdict}
    for seed, other in replicates.items():
        by_seed[seed] = _verdict(other.families[name]) if name in other.families else None
    if len(set(by_seed.values())) > 1:
        flips.add("seed")
    notes = dict(registration.family_notes[name])
    return FamilyResult(verdict=verdict, flips=sorted(flips), passes=passes, by_seed=by_seed, **notes)


def _verdict(passes: verdicts.Passes) -> VerdictName:
    return verdicts.verdict(passes, verdicts.is_replicated(passes))


def _changes(earlier: EarlierVerdict, families: Mapping[str, FamilyResult]) -> Iterator[Change]:
    for name, before in earlier.families.items():
        after = families[name]
        if before.verdict != after.verdict:
            yield Change(family=name, pass_name=None, before=before.verdict, after=after.verdict)
        for at, result in before.passes.items():
            if result.outcome != after.passes[at].outcome:
                yield Change(family=name, pass_name=at, before=result.outcome, after=after.passes[at].outcome)
