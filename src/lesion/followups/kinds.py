"""The kinds of follow-up. A new one is a module that designs an `Experiment`, and a row here."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from lesion.engines.protocol import Engine
from lesion.execution.run import Run
from lesion.followups import dose, injection, scan
from lesion.followups.keep import design as keep
from lesion.records.followup import Experiment, FollowUpResult, Observation


@dataclass(frozen=True)
class FollowUp:
    summary: Callable[[FollowUpResult], str]
    findings: Callable[[FollowUpResult], FollowUpResult] = lambda result: result
    """Adds what follows from the steps together."""
    observe: Callable[[Engine, Any, Run, Experiment, Sequence[str]], Observation] | None = None
    """What it measures besides scores, given the tokenizer and the user's prompts."""


def _costliest_part(result: FollowUpResult) -> str:
    (axis,) = result.on_axes
    worst = max(result.steps, key=lambda step: step.effects[axis].effect)
    cost = worst.effects[axis].effect
    return f"Of the outlying draw {result.settings['draw']}, {worst.at} alone cost {cost:.2f} nats on {axis}."


FOLLOW_UPS = {
    "dose": FollowUp(dose.summary, dose.findings),
    "scan": FollowUp(scan.summary, scan.findings),
    "inject": FollowUp(injection.summary, observe=injection.observe),
    "keep": FollowUp(keep.summary),
    "trace": FollowUp(_costliest_part),
}
