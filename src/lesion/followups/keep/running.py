"""Choose on atlas text, store the choice, and only then score test items."""

from dataclasses import replace
from pathlib import Path

from lesion.analysis.effects import AxisScores
from lesion.analysis.intervals import Interval
from lesion.core.errors import LesionError
from lesion.core.hashing import digest
from lesion.core.removal import as_experts, as_flags
from lesion.discovery.probe import EngineProbe
from lesion.engines.choice import Needs, require_capable
from lesion.execution.executor import Executor
from lesion.execution.gathered import Gathered
from lesion.execution.run import Run
from lesion.followups.evaluation import comparison_of
from lesion.followups.keep.chooser import LARGEST_SLOPE, Chooser, Texts
from lesion.followups.keep.design import OWN, RANDOM, Request, experiments, rankings
from lesion.followups.keep.openings import opening_texts
from lesion.followups.running import ModelPlace, conduct, place_of, reopen_model
from lesion.records.followup import Experiment
from lesion.records.keeping import Choice, Cost, Kept
from lesion.records.verdict import Effect
from lesion.store.documents import read_record, write_record
from lesion.store.folder import RunFolder
from lesion.store.scores import Scores

RIVALS = ("frequency", "reap")
PASSES_A_ROUND = 4


def keep(executor: Executor, request: Request, place: ModelPlace) -> None:
    run = executor.hold(executor.root)
    registration, checkpoint = run.folder.registered(), reopen_model(run, place)
    tested = [
        case for (name, _), each in run.cases.items() if name in request.pass_names(registration) for case in each
    ]
    own_tokens = sum(case.length for case in run.atlas_cases if case.axis in request.own(registration))
    needs = Needs(
        token_passes=sum(case.length for case in tested) * (4 + request.draws)
        + own_tokens * PASSES_A_ROUND * request.rounds,
        longest=max(case.length for case in [*tested, *run.atlas_cases]),
        generation=any(case.prompt for case in tested),
    )
    engine = run.record.inputs.model.engine
    executor.use(engine, checkpoint, needs, run.atlas_texts)
    try:
        require_capable(engine, checkpoint, executor.options, replace(needs, gradients=True))
        gradients = True
    except LesionError:  # a streamed model, vLLM, or a router that the estimate does not cover
        gradients = False

    path = _choice_path(run.folder, request)
    # A choice that was made without gradients gives way to a better one.
    if not path.exists() or (gradients and not read_record(path, Choice).gradients):
        write_record(path, _choose(executor, run, request, gradients))
    for experiment in experiments(registration, request, read_record(path, Choice)):
        conduct(executor, run, experiment)


def read_kept(folder: RunFolder, request: Request) -> Kept:
    """From what `keep` stored."""
    registration, choice = folder.registered(), read_record(_choice_path(folder, request), Choice)
    layout = registration.layout
    return Kept(
        axis=request.axis,
        on_axes=request.own(registration),
        keep=request.keep,
        experts_per_layer=layout.experts,
        remaining=as_experts(layout, ~as_flags(layout, choice.dropped[OWN])),
        experts=choice.dropped[OWN],
        choice=choice,
        costs=[cost for each in experiments(registration, request, choice) for cost in _costs(folder, each, choice)],
    )


def _choice_path(folder: RunFolder, request: Request) -> Path:
    name = digest([folder.registered().hash, request.axis, request.keep, request.rounds])[:8]
    return folder.followup(f"choice-{name}") / "choice.json"


def _choose(executor: Executor, run: Run, request: Request, gradients: bool) -> Choice:
    registration, tokens = run.folder.registered(), run.atlas_texts
    layout, own = registration.layout, request.own(registration)
    lengths = {row: len(tokens[row]) for row, case in enumerate(run.atlas_cases) if case.axis in own}
    openings = opening_texts(executor.model.checkpoint.tokenizer, [tokens[row] for row in lengths])
    texts = Texts.of(lengths, range(len(tokens), len(tokens) + len(openings)))
    probe = EngineProbe(executor.engine, [*tokens, *openings], "mask", gradients, LARGEST_SLOPE)
    chooser = Chooser(probe, layout, texts, as_flags(layout, registration.critical))
    starts = {
        name: chooser.ranked(worth, request.keep) for name, worth in rankings(run.folder.load_atlas(), own).items()
    }
    with executor.progress.stage("Choosing", 1 + request.rounds) as advance:
        chosen = chooser.choose(starts, request.rounds, advance)
    masks = {OWN: chosen.best.dropped} | {name: starts[name] for name in RIVALS if name in starts}
    return Choice(
        axis=request.axis,
        keep=request.keep,
        dropped={name: as_experts(layout, mask) for name, mask in masks.items()},
        start=chosen.start,
        start_rise=chosen.start_rise,
        rounds=chosen.rounds,
        breakage=chosen.best.breakage,
        gradients=gradients,
    )


def _costs(folder: RunFolder, experiment: Experiment, choice: Choice) -> list[Cost]:
    place = place_of(Run(folder), experiment)
    plan = read_record(place / "plan.json", Experiment)
    gathered = Gathered(Scores(place / "scores"), folder.registered(), plan.hash)
    draws = [step.condition for step in plan.steps if step.series == RANDOM]
    return [
        Cost(
            pass_name=plan.pass_name,
            axis=axis,
            unit="accuracy" if scores.accuracy else "nats",
            items=len(scores.ids),
            baseline=scores.baseline,
            effects={name: _effect(found) for name, found in scores.intervals(list(choice.dropped)).items()},
            random=scores.effects(draws).tolist(),
            over_swaps=_over_own(scores, [name for name in choice.dropped if name != OWN]),
        )
        for axis, scores in gathered.axes(comparison_of(plan)).items()
    ]


def _over_own(scores: AxisScores, rivals: list[str]) -> dict[str, Effect]:
    gaps = scores.differences(rivals) - scores.differences([OWN])
    found = scores.bootstrap.intervals(gaps, scores.accuracy)
    return {name: _effect(each) for name, each in zip(rivals, found, strict=True)}


def _effect(interval: Interval) -> Effect:
    return Effect(effect=interval.mean, ci=(interval.low, interval.high))
