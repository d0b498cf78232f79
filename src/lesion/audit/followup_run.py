"""Reopen a finished run's model, and conduct further experiments with it."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from lesion.audit.bench import Bench
from lesion.audit.evaluation import Experiment, evaluate
from lesion.audit.experiment import conduct
from lesion.audit.stored import Cases, load_atlas, load_cases
from lesion.audit.team import Team
from lesion.core.conditions import BASELINE
from lesion.core.errors import LesionError
from lesion.core.progress import Progress
from lesion.core.requests import Prompt
from lesion.engines.checkpoint import Checkpoint
from lesion.engines.choice import Needs
from lesion.engines.protocol import Options
from lesion.metrics.tokens import prompt_tokens
from lesion.store.files import read_document, write_document
from lesion.store.folder import RunFolder
from lesion.study.section import ATLAS

MASS_ITEMS, OPENING_TOKENS, SAMPLE_TOKENS, MOST_SAMPLES = 8, 12, 32, 6


def follow_up(
    folder: RunFolder,
    experiments: Sequence[Experiment],
    options: Options,
    team: Team,
    progress: Progress,
    present: Callable[[], object],
    model: str | None = None,
    prompts: Sequence[str] = (),
    remote_code: bool = False,
) -> list[dict[str, Any]]:
    run, cases = read_document(folder.run), load_cases(folder)
    registered = run["inputs"]["model"]
    commit = registered["weights"] if len(registered["weights"]) == 40 else "main"
    # Never from the folder: a run that someone sent must not be able to turn remote code on.
    checkpoint = Checkpoint(model or run["model_location"], commit, registered["dtype"], remote_code)
    if checkpoint.identity(run["file_hashes"]) != registered["weights"]:
        raise LesionError(
            f"{checkpoint.name} is not the model that {folder.path} was run on. Name that one with --model."
        )
    used = [
        (each, case) for each in experiments for axis in each.axes for case in cases[each.pass_name, axis][: each.items]
    ]
    openings = [prompt_tokens(checkpoint.tokenizer, prompt, templated=False) for prompt in prompts]
    if not all(openings):
        raise LesionError("A --prompt is empty. Give some text to continue.")
    needs = Needs(
        token_passes=sum(case.length * len(each.conditions) for each, case in used),
        longest=SAMPLE_TOKENS + max([*(case.length for each in cases.values() for case in each), *map(len, openings)]),
        generation=bool(prompts) or any(case.prompt for _, case in used),
        injection=any(each.kind == "inject" for each in experiments),
    )
    sample = [case.spans[0].tokens for (name, _), each in cases.items() if name == ATLAS for case in each]
    bench = Bench(registered["engine"], checkpoint, options, needs, sample, team, progress)
    bench.check()
    places = []
    with ExitStack() as held:
        held.callback(bench.close)
        if team.leads:
            held.enter_context(folder.locked())
        for experiment in experiments:
            places.append(conduct(bench, folder, cases, experiment))
            if experiment.kind == "inject" and team.leads:
                _observe_injection(bench, folder, cases, experiment, places[-1], openings)
        team.lead(present)
    return [read_document(place / "result.json") for place in places]


def _observe_injection(
    bench: Bench, folder: RunFolder, cases: Cases, experiment: Experiment, place: Path, openings: list[tuple[int, ...]]
) -> None:
    """A forced expert gets the weight that the model gives it, which may be next to none, so the mass is measured."""
    injected, random = experiment.conditions["injected"], experiment.conditions[experiment.steps[0]["nulls"][0]]
    members, engine = load_atlas(folder).members(injected.experts), bench.engine
    texts = {
        axis: [case.request[0] for case in cases[experiment.pass_name, axis][:MASS_ITEMS]] for axis in experiment.axes
    }
    mass: dict[str, dict[str, float]] = {axis: {} for axis in texts}
    for condition in (BASELINE, injected):
        seen = engine.observe([text for each in texts.values() for text in each], lambda _: None, condition).mass
        for axis, part in zip(texts, seen.reshape(len(texts), -1, *members.shape).sum(1), strict=True):
            mass[axis][condition.name] = float(part[members].sum() / part[members.any(1)].sum())
    samples = []
    if engine.can_generate:
        openings = openings or [each[0][:OPENING_TOKENS] for each in texts.values()][:MOST_SAMPLES]
        written = engine.generate([Prompt(tokens, SAMPLE_TOKENS) for tokens in openings], [BASELINE, injected, random])
        for tokens, *completions in zip(openings, *written, strict=True):
            columns = dict(zip(("baseline", "injected", "random"), (each.text for each in completions), strict=True))
            samples.append({"prompt": bench.checkpoint.tokenizer.decode(tokens, skip_special_tokens=True), **columns})
    write_document(place / "observed.json", {"mass": mass, "samples": samples})
    write_document(place / "result.json", evaluate(place, folder.registered()))
