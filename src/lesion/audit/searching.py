"""The stage that finds families by ablation, on atlas text alone."""

from collections.abc import Mapping, Sequence

from lesion.audit.probe import StoredProbe
from lesion.discovery.budget import Workload
from lesion.discovery.discover import discover
from lesion.discovery.space import Space
from lesion.execution.executor import Executor
from lesion.execution.run import Run
from lesion.families.atlas import Atlas
from lesion.families.selector import shuffled
from lesion.records.discovery import Discovery
from lesion.study.schema import Study
from lesion.study.section import ATLAS


def domains_searched(study: Study) -> dict[str, list[str]]:
    """Their axes that have atlas text. Discovery proposes only what some pass can test."""
    axes = set(study.axes_of(ATLAS))
    if study.discovers:
        axes &= {axis for name in study.passes for axis in study.axes_of(name)}
    domains = {name: [axis for axis in members if axis in axes] for name, members in study.domains.items()}
    return {name: members for name, members in domains.items() if len(members) > 1}


def targets_searched(study: Study, given: Sequence[str]) -> dict[str, list[str]]:
    """Under `discover`, the study's groups, which are tried beside what the atlas suggests."""
    if study.discovers:
        return dict(study.groups)
    return {name: axes for name, axes in study.targets.items() if name not in given}


def price(study: Study, given: Sequence[str], lengths: Mapping[str, Sequence[int]], gradients: bool) -> int:
    """The most token passes that the search takes. Refuses a budget that is too small."""
    targets = targets_searched(study, given)
    if not (study.searches and (targets or study.discovers)):
        return 0
    return Workload(lengths, domains_searched(study), targets, study.discovers, gradients).price(study.families.budget)


def search(executor: Executor, run: Run) -> None:
    study = run.study
    targets = targets_searched(study, list(run.record.inputs.given))
    if run.is_registered or not (study.searches and (targets or study.discovers)):
        return
    atlas = run.folder.load_atlas()
    found = _search(executor, run, atlas, targets, study.discovers)
    run.survey = run.survey.model_copy(update={"discovery": found})
    if study.controls.shuffled and found.families:
        targets = {name: family.axes for name, family in found.families.items()}
        control = _search(executor, run, shuffled(atlas, study.seed), targets, proposing=False)
        run.survey = run.survey.model_copy(update={"shuffled_discovery": control})


def _search(
    executor: Executor, run: Run, atlas: Atlas, targets: Mapping[str, Sequence[str]], proposing: bool
) -> Discovery:
    study, asked = run.study, run.study.families
    space = Space(
        atlas=atlas,
        lengths=[len(text) for text in run.atlas_texts],
        domains=domains_searched(study),
        critical=run.survey.critical,
        exclude=asked.exclude,
        layers=asked.layers,
        max_experts=asked.max_experts,
        selectivity=study.rules.selectivity,
        least_effect=asked.least_effect,
        seed=study.seed,
    )
    return discover(StoredProbe.of(executor, run), space, targets, proposing, asked.budget, executor.progress)
