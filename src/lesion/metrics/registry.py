"""The metrics, built in and added."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

from lesion.core.errors import LesionError, suggest
from lesion.metrics import graders, prompts
from lesion.metrics.code_hash import code_hash
from lesion.metrics.graders import Grade
from lesion.study.formats import Item


@dataclass(frozen=True)
class Metric:
    functions: tuple[Callable[..., Any], ...] = field(default=(), kw_only=True)
    """The user's own, for a metric that was added."""

    @property
    def code_hash(self) -> str | None:
        """Taken when a run asks: a helper may be defined, or a constant changed, after the metric was added."""
        return code_hash(*self.functions) if self.functions else None


@dataclass(frozen=True)
class Likelihood(Metric):
    """Mean NLL per token of a completion, given a prompt."""

    parts: Callable[[Item], tuple[str, str]]
    needs: str = "text"
    scores_turns: bool = False
    """Of a conversation, it scores all the assistant's turns."""


@dataclass(frozen=True)
class Accuracy(Metric):
    """A grade from 0 to 1 for what the model writes."""

    ask: Callable[[Item, bool], str]
    """The question, as a chat message or as plain text to continue."""
    grade: Callable[[Item, str], Grade]
    needs: str = "text"
    max_new_tokens: int = 512


METRICS: dict[str, Likelihood | Accuracy] = {
    "nll": Likelihood(lambda item: ("", item.text), scores_turns=True),
    "problem_nll": Likelihood(lambda item: ("", item.question)),
    "solution_nll": Likelihood(lambda item: (item.question + item.joint, item.solution), "solution", scores_turns=True),
    "choice": Accuracy(prompts.choice, graders.choice, "options", 16),
    "math": Accuracy(prompts.math, graders.math, "answer"),
    "code": Accuracy(prompts.code, graders.code, "tests"),
}
BUILT_IN = frozenset(METRICS)


def find_metric(name: str) -> Likelihood | Accuracy:
    if name not in METRICS:
        raise LesionError(f"Unknown metric {name!r}. {suggest(name, METRICS)} Add your own with lesion.add_metric.")
    return METRICS[name]


def unit_of(name: str) -> Literal["nats", "accuracy"]:
    return "nats" if isinstance(find_metric(name), Likelihood) else "accuracy"


def add_metric(
    name: str,
    *,
    prompt: Callable[[Item], str],
    grade: Callable[[Item, str], float | bool | None] | None = None,
    completion: Callable[[Item], str] | None = None,
) -> None:
    """Add a metric that studies run from this process can name.

    Give `grade(item, output)` to score what the model writes, from 0 to 1, or None if it cannot be parsed.
    Or give `completion(item)` to score the NLL of that text after the prompt.
    """
    if name in BUILT_IN:
        raise LesionError(f"{name!r} is a built-in metric. Choose another name.")
    if completion and not grade:
        METRICS[name] = Likelihood(lambda item: (prompt(item), completion(item)), functions=(prompt, completion))
        return
    if not grade or completion:
        raise LesionError("A metric needs either `grade` or `completion`, and not both.")

    def checked(item: Item, output: str) -> Grade:
        score = grade(item, output)
        if score is not None and not 0 <= score <= 1:
            raise LesionError(
                f"Metric {name!r} gave {score} for item {item.id}. Grades go from 0 to 1; higher is better."
            )
        return Grade(float(score or 0), unparsed=score is None)

    METRICS[name] = Accuracy(lambda item, _: prompt(item), checked, functions=(prompt, grade))
