"""Run experiments through the executor, and store them beside the run."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from lesion.core.errors import LesionError
from lesion.engines.checkpoint import Checkpoint
from lesion.engines.choice import Needs
from lesion.execution.executor import Executor
from lesion.execution.lazy_engine import identify
from lesion.execution.run import Run
from lesion.followups.evaluation import comparison_of, write_result
from lesion.followups.injection import SAMPLE_TOKENS
from lesion.followups.kinds import FOLLOW_UPS
from lesion.metrics.tokens import prompt_tokens
from lesion.records.followup import Experiment, FollowUpResult
from lesion.store.differences import changed_model
from lesion.store.documents import read_record, sealed, write_record
from lesion.store.scores import Scores


@dataclass(frozen=True)
class ModelPlace:
    location: str | None = None
    """If it has moved."""
    remote_code: bool = False
    """Never from the folder: a run that someone sent must not be able to turn remote code on."""


def reopen_model(run: Run, place: ModelPlace) -> Checkpoint:
    record, registered = run.record, run.record.inputs.model
    checkpoint = Checkpoint(
        place.location or record.model_location, registered.revision, registered.dtype, place.remote_code
    )
    if difference := changed_model(registered, identify(checkpoint, registered.engine, dict(record.file_hashes))):
        raise LesionError(
            f"{checkpoint.name} is not the model that {run.folder.path} was run on: {difference}. "
            "Name that one with --model."
        )
    return checkpoint


def follow_up(
    executor: Executor, experiments: Sequence[Experiment], place: ModelPlace, prompts: Sequence[str] = ()
) -> list[str]:
    """Returns the names of their folders."""
    run = executor.hold(executor.root)
    checkpoint = reopen_model(run, place)
    openings = [prompt_tokens(checkpoint.tokenizer, prompt, templated=False) for prompt in prompts]
    if not all(prompts) or not all(openings):
        raise LesionError("A --prompt is empty. Give some text to continue.")
    blocks = [block for each in experiments for block in comparison_of(each).blocks(run.folder.scores, run.cases)]
    lengths = [case.length for each in run.cases.values() for case in each]
    operators = {condition.operator for each in experiments for condition in each.conditions.values()}
    needs = Needs(
        token_passes=sum(case.length * len(block.conditions) for block in blocks for case in block.cases),
        longest=SAMPLE_TOKENS + max([*lengths, *map(len, openings)]),
        generation=bool(prompts) or any(case.prompt for block in blocks for case in block.cases),
        injection=not operators.isdisjoint(("inject", "favour")),
    )
    executor.use(run.record.inputs.model.engine, checkpoint, needs, run.atlas_texts)
    for experiment in experiments:
        conduct(executor, run, experiment, prompts)
    return [place_of(run, experiment).name for experiment in experiments]


def place_of(run: Run, experiment: Experiment) -> Path:
    return run.folder.followup(f"{experiment.kind}-{sealed(experiment).hash[:8]}")


def conduct(executor: Executor, run: Run, experiment: Experiment, prompts: Sequence[str] = ()) -> FollowUpResult:
    place = place_of(run, experiment)
    write_record(place / "plan.json", experiment)
    _score(executor, run, place)
    if observe := FOLLOW_UPS[experiment.kind].observe:
        tokenizer = executor.model.checkpoint.tokenizer
        write_record(place / "observed.json", observe(executor.engine, tokenizer, run, experiment, prompts))
    return write_result(run.folder, place)


def mend_followups(executor: Executor, run: Run) -> None:
    """Score again whatever a finished follow-up has lost."""
    for place in run.folder.followups():
        _score(executor, run, place)
        write_result(run.folder, place)


def _score(executor: Executor, run: Run, place: Path) -> None:
    experiment = read_record(place / "plan.json", Experiment)
    blocks = comparison_of(experiment).blocks(Scores(place / "scores"), run.cases)
    executor.sweep(run, experiment.kind.capitalize(), experiment.hash, blocks)
