"""Where a family acts, a window of layers at a time."""

from lesion.core.conditions import Condition
from lesion.core.errors import LesionError
from lesion.core.experts import spans
from lesion.core.text import plural
from lesion.followups.subject import Subject
from lesion.records.followup import Experiment, FollowUpResult


def design(subject: Subject, window: int = 1) -> Experiment:
    family, operator, layers = subject.family, subject.registration.operator, list(subject.family)
    if not 1 <= window <= len(family):
        raise LesionError(f"The window must be from 1 to {len(family)}, the number of layers that the family is in.")
    for start in range(0, len(layers), window):
        part = {layer: family[layer] for layer in layers[start : start + window]}
        label = spans(part)
        condition = Condition(f"layers {label}", part, operator)
        subject.add("family", label, condition, subject.random_like(part, label, operator), judged=True)
    return subject.experiment("scan", {"window": window})


def findings(result: FollowUpResult) -> FollowUpResult:
    return result.model_copy(update={"acts_in": [str(step.at) for step in result.steps if step.over_null]})


def summary(result: FollowUpResult) -> str:
    allowing = f"allowing for the {plural(len(result.steps), 'window')} tried"
    if result.acts_in:
        return f"{result.family} beats random sets in layers {', '.join(result.acts_in)}, {allowing}."
    return f"{result.family} is not shown to beat random sets in any single window, {allowing}."
