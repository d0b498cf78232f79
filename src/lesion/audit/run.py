"""The whole protocol."""

import shutil

from lesion.audit.causes import map_causes
from lesion.audit.conclusion import write_verdict
from lesion.audit.inputs import begin
from lesion.audit.plan import plan
from lesion.audit.probe import answers_of
from lesion.audit.registration import write_registration
from lesion.audit.searching import search
from lesion.audit.sources import Request
from lesion.audit.survey import map_routing, screen_critical
from lesion.core.conditions import BASELINE
from lesion.execution.comparison import Block
from lesion.execution.executor import Executor
from lesion.execution.run import Run
from lesion.followups.running import mend_followups
from lesion.followups.trace import trace_outliers


def run_audit(executor: Executor, request: Request, until: str | None = None) -> None:
    """Each stage skips what the folder holds already, so that running again resumes."""
    begin(executor, request)
    executor.run(map_routing)
    if until == "atlas":
        return
    for stage in (screen_critical, map_causes, search, register):
        executor.run(stage)
    if until == "register":
        return
    for stage in (ablate, conclude, trace_outliers, mend_followups):
        executor.run(stage)


def register(executor: Executor, run: Run) -> None:
    if not run.is_registered:
        write_registration(run)
        shutil.rmtree(answers_of(run), ignore_errors=True)  # they served only to resume, and can be large
    executor.progress.note(f"Registered as {run.folder.registered().hash}")


def ablate(executor: Executor, run: Run) -> None:
    registration = run.folder.registered()
    blocks: list[Block] = []
    for part in plan(registration.study, registration):
        by_token = [] if part.null else [BASELINE.name, *part.targets]
        blocks += part.comparison.blocks(part.scores(run.folder), run.cases, by_token)
    executor.sweep(run, "Ablations", registration.hash, blocks)


def conclude(executor: Executor, run: Run) -> None:
    write_verdict(run.folder)
