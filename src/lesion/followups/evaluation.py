"""An experiment's result, from its stored scores. Needs no model."""

from pathlib import Path

from lesion.analysis.judge import Judge
from lesion.execution.comparison import Comparison
from lesion.execution.gathered import Gathered
from lesion.followups.kinds import FOLLOW_UPS
from lesion.records.followup import Experiment, FollowUpResult, Observation, Step, StepResult
from lesion.records.registration import Registration
from lesion.store.documents import read_record
from lesion.store.folder import RunFolder, current
from lesion.store.scores import Scores


def comparison_of(experiment: Experiment) -> Comparison:
    # Conditions that begin in the same layer go together, and share all the layers before it.
    conditions = sorted(experiment.conditions.values(), key=lambda each: min(each.experts, default=0))
    return Comparison(
        experiment.pass_name,
        experiment.axes,
        {each.name: each for each in conditions},
        {step.condition: step.nulls for step in experiment.steps},
        experiment.folds,
        experiment.items,
    )


def evaluate(place: Path, registration: Registration) -> FollowUpResult:
    experiment = read_record(place / "plan.json", Experiment)
    comparison, gathered = comparison_of(experiment), Gathered(Scores(place / "scores"), registration, experiment.hash)
    axes, tests = gathered.axes(comparison), sum(step.judged for step in experiment.steps)
    own = [axis for axis in axes if experiment.family is None or axis in registration.targets[experiment.family]]
    judge = Judge(axes, list(comparison.draws_of), registration.rules, max(1, tests), gathered.noise)
    observed = read_record(place / "observed.json", Observation) if (place / "observed.json").exists() else None
    result = FollowUpResult(
        kind=experiment.kind,
        family=experiment.family,
        on_axes=own,
        pass_name=experiment.pass_name,
        unit=registration.items[experiment.pass_name][own[0]].unit,
        items=min(len(scores.ids) for scores in axes.values()),
        operator=experiment.conditions[experiment.steps[0].condition].operator,
        settings=experiment.settings,
        steps=[_step(step, own, comparison, judge) for step in experiment.steps],
        mass=observed.mass if observed else None,
        samples=observed.samples if observed else None,
    )
    return FOLLOW_UPS[experiment.kind].findings(result)


def _step(step: Step, own: list[str], comparison: Comparison, judge: Judge) -> StepResult:
    draws, fair = comparison.null_for(step.condition)
    effects = judge.main.effects(step.condition, draws)
    outcome, over_null = None, None
    if step.judged:
        outcome = judge(step.condition, own, draws, fair).corrected_outcome
        over_null = judge.corrected.evidence(step.condition, own, draws).over_null.item()
    others = [axis for axis in effects if axis not in own]
    return StepResult(
        series=step.series,
        at=step.at,
        outcome=outcome,
        over_null=over_null,
        worst_off_axis=max(others, key=lambda axis: effects[axis].effect, default=None),
        effects=effects,
    )


def write_result(folder: RunFolder, place: Path) -> FollowUpResult:
    result = evaluate(place, folder.registered())
    folder.write_result(place / "result.json", result)
    return result


def current_result(folder: RunFolder, place: Path) -> FollowUpResult:
    return current(place / "result.json", FollowUpResult, lambda: evaluate(place, folder.registered()))
