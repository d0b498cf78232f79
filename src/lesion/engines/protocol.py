from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Protocol

from lesion.core.attribution import Attribution
from lesion.core.conditions import BASELINE, Condition, Mosaic
from lesion.core.errors import LesionError, suggest
from lesion.core.requests import Completion, Floats, Prompt, Span, Traffic
from lesion.core.sizes import parse_bytes

Advance = Callable[[float], None]
"""Told how many token passes were just finished."""


@dataclass(frozen=True)
class Options:
    """How to run, as opposed to what to run. None of it is registered."""

    device: str | None = None
    memory: int | None = None
    device_map: bool = False
    tensor_parallel: int = 1
    pipeline_parallel: int = 1
    expert_parallel: bool = False
    vllm: dict[str, object] = field(default_factory=dict)
    cache: bool = True
    """Whether to use the results that other studies left, and to leave these for them."""

    @staticmethod
    def of(memory: str | int | None = None, **given: Any) -> "Options":
        known = [each.name for each in fields(Options)]
        for name in given:
            if name not in known:
                raise LesionError(f"Unknown option {name!r}. {suggest(name, known)}")
        return Options(memory=None if memory is None else parse_bytes(memory), **given)


@dataclass(frozen=True)
class Setup:
    """What an engine settled on for a model."""

    path: str
    """Everything that moves rounding. Scores from two paths are never mixed."""
    packed: bool
    batch_tokens: int
    decode_tokens: int
    token_noise: float
    """Root mean square difference in one token's NLL between two ways of computing it."""
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Job:
    """One batch, under each of some conditions."""

    spans: Sequence[Span]
    conditions: Sequence[Condition | Mosaic]
    prune: bool = False
    """Let a condition skip the items that it leaves unchanged. This moves the rest into another batch."""


class Engine(Protocol):
    setup: Setup
    can_generate: bool

    def observe(self, texts: Sequence[Sequence[int]], advance: Advance, condition: Condition = BASELINE) -> Traffic: ...

    def score(self, jobs: Sequence[Job], advance: Advance) -> Iterator[Floats]:
        """For each job in turn, [condition, scored token] NLLs, span after span."""
        ...

    def generate(self, prompts: Sequence[Prompt], conditions: Sequence[Condition]) -> list[list[Completion]]:
        """[condition][prompt]."""
        ...

    def attribute(self, texts: Sequence[Sequence[int]], asked: Attribution, advance: Advance) -> Floats:
        """[text, layer, expert]: the estimated rise in NLL from ablating each expert alone."""
        ...

    def close(self) -> None: ...
