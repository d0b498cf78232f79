"""Run an experiment through the sweep, and store it beside the run."""

from dataclasses import asdict
from pathlib import Path

from lesion.audit.bench import Bench
from lesion.audit.evaluation import Experiment, evaluate
from lesion.audit.stored import Cases
from lesion.audit.sweep import Block, sweep
from lesion.core.conditions import BASELINE
from lesion.core.hashing import digest
from lesion.store.files import write_document
from lesion.store.folder import RunFolder
from lesion.store.scores import Scores


def conduct(bench: Bench, folder: RunFolder, cases: Cases, experiment: Experiment) -> Path:
    plan = asdict(experiment) | {"registration": folder.registered()["hash"], "exploratory": True}
    name = digest(plan)
    place = folder.followup(f"{experiment.kind}-{name[:8]}")
    bench.team.lead(lambda: write_document(place / "plan.json", {"hash": name, **plan}))
    # Conditions that begin in the same layer go together, and share all the layers before it.
    conditions = sorted(experiment.conditions.values(), key=lambda each: min(each.experts, default=0))
    chosen = [case for axis in experiment.axes for case in cases[experiment.pass_name, axis][: experiment.items]]
    sweep(bench, experiment.kind.capitalize(), name, [Block(Scores(place / "scores"), chosen, [BASELINE, *conditions])])
    bench.team.lead(lambda: write_document(place / "result.json", evaluate(place, folder.registered())))
    return place
