"""What an engine is asked, and what it answers."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lesion.core import thinking
from lesion.core.errors import RunError

Floats = NDArray[np.floating]
Ints = NDArray[np.integer]
CONTEXT_TOKENS = 32
"""Enough of a prompt's end to hold a marker of thinking."""


@dataclass(frozen=True)
class Span:
    """Tokens to score from position `start` on. The first token is never scored."""

    tokens: tuple[int, ...]
    start: int = 1
    fold: int = field(default=0, repr=False)
    """Which of a mosaic's conditions it is under. It is no part of an item, whose fingerprint hashes the repr."""

    @property
    def scored(self) -> int:
        return len(self.tokens) - self.start


class NotFiniteError(RunError):
    def __init__(self) -> None:
        super().__init__(
            "The model gave a score that is not finite, so the batch was not kept. In float16 this is usually "
            "overflow: use bfloat16 or float32. Otherwise a weight is damaged: `lesion check` names it."
        )


def span_means(token_nll: Floats, spans: Sequence[Span], skipped: Sequence[Sequence[int]] = ()) -> Floats:
    """[condition, scored token] as [condition, span]. `skipped` gives, by span, scored tokens that do not count."""
    if not np.isfinite(token_nll).all():
        raise NotFiniteError
    lengths = np.array([span.scored for span in spans])
    starts, losses = np.cumsum(lengths) - lengths, token_nll.astype(np.float64)
    for index, positions in enumerate(skipped):
        losses[:, starts[index] + np.array(positions, int)] = 0
        lengths[index] -= len(positions)
    return np.add.reduceat(losses, starts, axis=1) / lengths


def in_span_order(parts: Sequence[Floats], groups: Sequence[Sequence[int]], spans: Sequence[Span]) -> Floats:
    """Join the [..., scored token] scores of groups of spans, as if all had been scored together."""
    order = [index for group in groups for index in group]
    owners = np.repeat(order, [spans[index].scored for index in order])
    return np.concatenate(parts, -1)[..., owners.argsort(kind="stable")]


@dataclass(frozen=True)
class Prompt:
    """Tokens to continue."""

    tokens: tuple[int, ...]
    max_new_tokens: int
    stop: tuple[str, ...] = ()
    temperature: float = 0.0
    seed: int = 0

    def completed(self, tokenizer: Any, tokens: Sequence[int], ended: bool) -> "Completion":
        """Thinking is kept as written, with its markers. Stop strings count only after it."""
        both, first = [*self.tokens[-CONTEXT_TOKENS:], *tokens], min(len(self.tokens), CONTEXT_TOKENS)

        def between(start: int, end: int, special: bool) -> str:
            # Decoded alone, a first token can lose its leading space, which matters in code.
            anchor = max(0, start - 4)
            before, whole = (
                tokenizer.decode(both[anchor:stop], skip_special_tokens=not special, clean_up_tokenization_spaces=False)
                for stop in (start, end)
            )
            return whole[len(before) :]

        written = between(first, len(both), special=True)
        start = thinking.body_start(between(0, first, special=True), written)
        if start is None:
            return Completion(written, cut_off=not ended, answer_start=None)
        split = bisect_left(range(len(both) + 1), start, first, key=lambda end: len(between(first, end, special=True)))
        body = between(first, split, special=True)[start:] + between(split, len(both), special=False)
        body = thinking.BODY_TAGS.sub("", body.lstrip("\n") if start else body)
        stops = [body.index(stop) for stop in self.stop if stop in body]
        return Completion(written[:start] + body[: min(stops, default=None)], not (ended or stops), start)


@dataclass(frozen=True)
class Completion:
    text: str
    """All that was written."""
    cut_off: bool
    answer_start: int | None = 0
    """Where the thinking ends in the text. None if it never did."""

    @property
    def answer(self) -> str | None:
        return None if self.answer_start is None else self.text[self.answer_start :]


@dataclass
class Traffic:
    """Where some texts were routed. Each array is [text, layer, expert]."""

    counts: Ints
    mass: Floats
    peak: Floats
    """The largest gate weight x output norm on any one token."""
    saliency: Floats | None
    """The sum of gate weight x output norm, where single experts' outputs can be seen."""

    def select(self, texts: Sequence[int]) -> "Traffic":
        rows = list(texts)
        saliency = None if self.saliency is None else self.saliency[rows]
        return Traffic(self.counts[rows], self.mass[rows], self.peak[rows], saliency)

    @staticmethod
    def joined(parts: "list[Traffic]") -> "Traffic":
        saliencies = [part.saliency for part in parts if part.saliency is not None]
        return Traffic(
            np.concatenate([part.counts for part in parts]),
            np.concatenate([part.mass for part in parts]),
            np.concatenate([part.peak for part in parts]),
            np.concatenate(saliencies) if saliencies else None,
        )
