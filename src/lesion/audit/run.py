"""The whole protocol."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from typing import Any

from lesion.audit import survey
from lesion.audit.bench import Bench
from lesion.audit.conclusion import conclude
from lesion.audit.design import LOAD_MATCHED, comparisons, load_comparisons
from lesion.audit.inputs import Inputs, claim, open_checkpoint, prepare
from lesion.audit.registration import register
from lesion.audit.sweep import Block, sweep
from lesion.audit.team import Team
from lesion.audit.trace import trace_outliers
from lesion.core.conditions import BASELINE
from lesion.core.progress import Progress
from lesion.core.text import counted
from lesion.engines.protocol import Options
from lesion.items.sampling import Pools
from lesion.store.files import write_document
from lesion.store.folder import RunFolder
from lesion.study.schema import Study


def run_audit(
    study: Study,
    pools: Pools,
    folder: RunFolder,
    until: str | None,
    options: Options,
    team: Team,
    progress: Progress,
    present: Callable[[], object],
) -> None:
    checkpoint = open_checkpoint(study)
    # A further seed repeats the whole study, from the sampling on. Each is registered before any is tested.
    runs = [prepare(study, folder, pools, checkpoint)] + [
        prepare(study.model_copy(update={"seed": seed, "seeds": []}), folder.replicate(seed), pools, checkpoint)
        for seed in study.seeds
    ]
    bench = Bench(study.engine, checkpoint, options, runs[0].needs(), runs[0].atlas_texts(), team, progress)
    bench.check()
    with ExitStack() as held:
        held.callback(bench.close)
        for inputs in runs if team.leads else ():
            held.enter_context(inputs.folder.locked())
            claim(inputs, checkpoint)
        _note_losses(runs[0], progress)
        for inputs in runs if team.leads else ():
            survey.map_routing(bench, inputs)
        team.meet()
        if until == "atlas":
            return
        for inputs in runs:
            _register(bench, inputs)
        progress.note(f"Registered as {folder.registered()['hash']}")
        if until == "register":
            return
        for inputs in reversed(runs):
            registration = inputs.folder.registered()
            sweep(bench, "Ablations", registration["hash"], list(_blocks(inputs, registration)))
            if team.leads:
                write_document(inputs.folder.verdict, conclude(inputs.folder))
            team.meet()
        trace_outliers(bench, folder, runs[0].cases)
        team.lead(present)


def _register(bench: Bench, inputs: Inputs) -> None:
    registered = inputs.folder.registration.exists()
    bench.team.meet()
    if not registered:
        critical, evidence = survey.screen_critical(bench, inputs)
        causal = survey.map_causes(bench, inputs, critical) if inputs.study.families.method == "causal" else None
        found = {"critical": critical, "critical_candidates": evidence, "causal": causal}
        bench.team.lead(lambda: register(inputs.study, inputs.folder, inputs.given, found))


def _blocks(inputs: Inputs, registration: Mapping[str, Any]) -> Iterator[Block]:
    folder = inputs.folder
    for scores, design in ((folder.scores, comparisons), (folder.control(LOAD_MATCHED), load_comparisons)):
        for each in design(inputs.study, registration):
            cases = [case for axis in each.axes for case in inputs.cases[each.pass_name, axis]]
            yield Block(
                scores, cases, each.conditions, frozenset([BASELINE.name, *each.subjects] if each.subjects else [])
            )


def _note_losses(inputs: Inputs, progress: Progress) -> None:
    for name, axes in inputs.summaries.items():
        for axis, summary in axes.items():
            losses = counted(summary["left_out"])
            if losses or summary["items"] < summary["asked"]:
                left_out = f"; left out {losses}" if losses else ""
                progress.note(f"{name}, {axis}: {summary['items']} of {summary['asked']} items{left_out}")
