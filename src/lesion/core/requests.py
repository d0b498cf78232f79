"""What an engine is asked, and what it answers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lesion.core.errors import RunError

Floats = NDArray[np.floating]
Ints = NDArray[np.integer]


@dataclass(frozen=True)
class Span:
    """Tokens to score from position `start` on. The first token is never scored."""

    tokens: tuple[int, ...]
    start: int = 1

    @property
    def scored(self) -> int:
        return len(self.tokens) - self.start


class NotFiniteError(RunError):
    def __init__(self) -> None:
        super().__init__(
            "The model gave a score that is not finite, so the batch was not kept. In float16 that is an overflow: "
            "use bfloat16 or float32. In those, a weight is NaN or infinite: fetch or save the checkpoint again."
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


@dataclass(frozen=True)
class Prompt:
    """Tokens to continue."""

    tokens: tuple[int, ...]
    max_new_tokens: int
    stop: tuple[str, ...] = ()
    temperature: float = 0.0
    seed: int = 0

    def completed(self, tokenizer: Any, tokens: Sequence[int], ended: bool) -> "Completion":
        # Decoded alone, a first token can lose its leading space, which matters in code.
        anchor = list(self.tokens[-4:])
        before, whole = (
            tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)
            for ids in (anchor, [*anchor, *tokens])
        )
        text = whole[len(before) :]
        stops = [text.index(stop) for stop in self.stop if stop in text]
        return Completion(text[: min(stops, default=None)], cut_off=not (ended or stops))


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
