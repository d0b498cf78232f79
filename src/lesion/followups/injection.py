"""A family forced on, or favoured."""

from collections.abc import Sequence
from math import isfinite
from typing import Any

from lesion.core.conditions import BASELINE, Condition, Operator
from lesion.core.errors import LesionError
from lesion.core.requests import Prompt
from lesion.engines.protocol import Engine
from lesion.execution.run import Run
from lesion.families.selector import take
from lesion.followups.subject import Subject
from lesion.metrics.tokens import prompt_tokens
from lesion.records.followup import Experiment, FollowUpResult, Observation, Sample

MASS_ITEMS, OPENING_TOKENS, SAMPLE_TOKENS, MOST_SAMPLES = 8, 12, 32, 6


def design(subject: Subject, strength: float | None = None, count: int | None = None) -> Experiment:
    layout, family = subject.atlas.layout, subject.family
    if strength is not None and (count is not None or not isfinite(strength)):
        raise LesionError("--strength takes a finite number and favours the whole family, so it goes without --count.")
    if count is not None and not 1 <= count <= layout.active:
        raise LesionError(f"--count must be from 1 to {layout.active}: a token takes only that many experts.")
    operator: Operator = "inject" if strength is None else "favour"
    if strength is None:
        family = {
            layer: sorted(take(layout, order[: len(family[layer])], count or layout.active, operator))
            for layer, order in subject.ranked().items()
        }
    draws = subject.random_like(family, "injected", operator, strength or 0.0)
    subject.add("family", "injected", Condition("injected", family, operator, strength or 0.0), draws, judged=False)
    return subject.experiment("inject", {"strength": strength, "count": count})


def observe(engine: Engine, tokenizer: Any, run: Run, experiment: Experiment, prompts: Sequence[str]) -> Observation:
    """A forced expert gets the weight that the model gives it, which may be next to none, so the mass is measured."""
    injected, random = experiment.conditions["injected"], experiment.conditions[experiment.steps[0].nulls[0]]
    members = run.folder.load_atlas().members(injected.experts)
    texts = {
        axis: [case.request[0] for case in run.cases[experiment.pass_name, axis][:MASS_ITEMS]]
        for axis in experiment.axes
    }
    mass: dict[str, dict[str, float]] = {axis: {} for axis in texts}
    for condition in (BASELINE, injected):
        seen = engine.observe([text for each in texts.values() for text in each], lambda _: None, condition).mass
        for axis, part in zip(texts, seen.reshape(len(texts), -1, *members.shape).sum(1), strict=True):
            mass[axis][condition.name] = float(part[members].sum() / part[members.any(1)].sum())
    if not engine.can_generate:
        return Observation(mass=mass, samples=[])
    openings = [prompt_tokens(tokenizer, prompt, templated=False) for prompt in prompts]
    openings = openings or [each[0][:OPENING_TOKENS] for each in texts.values()][:MOST_SAMPLES]
    written = engine.generate([Prompt(tokens, SAMPLE_TOKENS) for tokens in openings], [BASELINE, injected, random])
    samples = [
        Sample(
            prompt=tokenizer.decode(tokens, skip_special_tokens=True),
            baseline=plain.text,
            injected=forced.text,
            random=other.text,
        )
        for tokens, plain, forced, other in zip(openings, *written, strict=True)
    ]
    return Observation(mass=mass, samples=samples)


def summary(result: FollowUpResult) -> str:
    moves = [
        f"on {axis} from {each['baseline']:.0%} to {each['injected']:.0%}" for axis, each in (result.mass or {}).items()
    ]
    return f"Injecting {result.family} moves its share of the gate mass: {', '.join(moves)}."
