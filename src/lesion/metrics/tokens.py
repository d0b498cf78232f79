"""Text to scored spans."""

from bisect import bisect_right
from dataclasses import dataclass
from typing import Any

from lesion.core.errors import LesionError
from lesion.core.requests import Span

CHARACTERS_PER_TOKEN = 64
"""More than tokens average in any text, so that a book need not be tokenized to keep its first page."""


@dataclass(frozen=True)
class Encoded:
    span: Span
    pieces: list[str]
    """The text that each scored token adds. Empty where a token ends inside a character."""
    cut: bool


def encode(
    tokenizer: Any,
    prompt: str,
    completion: str,
    max_tokens: int | None = None,
    templated: bool = False,
    closed: bool = True,
) -> Encoded:
    """Tokenize both together, and score the tokens that end inside the completion. A plain text has no prompt."""
    limit = None if max_tokens is None else CHARACTERS_PER_TOKEN * max_tokens
    text = prompt + completion[:limit]
    tokens, ends, lead = _tokenize(tokenizer, text, templated, closed)
    start = max(1, bisect_right(ends, len(prompt)) if prompt else 0)
    kept = list(range(len(tokens)))
    if max_tokens is not None and len(tokens) > max_tokens:
        # The completion gives way down to half the room; then the prompt loses its beginning.
        end = min(len(tokens), max(max_tokens, start + max_tokens // 2))
        kept = kept[:lead] + kept[lead + end - max_tokens : end]
    scored = [index for index in kept if index >= start]
    pieces = [text[ends[index - 1] : ends[index]] for index in scored]
    span = Span(tuple(tokens[index] for index in kept), len(kept) - len(scored))
    return Encoded(span, pieces, len(kept) < len(tokens) or len(text) < len(prompt) + len(completion))


def _tokenize(tokenizer: Any, text: str, templated: bool, closed: bool) -> tuple[list[int], list[int], int]:
    """Tokens, where each ends in the text, and how many were put in front. An end token stays only if `closed`."""
    if not getattr(tokenizer, "is_fast", False):
        raise LesionError("lesion needs a fast tokenizer, which knows where tokens end. Load it with AutoTokenizer.")
    found = tokenizer(text, add_special_tokens=not templated, return_offsets_mapping=True, verbose=False)
    tokens, offsets = found["input_ids"], found["offset_mapping"]
    added = [sequence is None for sequence in found.sequence_ids()]
    if len(tokens) > 1 and tokens[0] == tokens[1] and added[0] and not added[1]:  # the text brought its own BOS
        tokens, offsets, added = tokens[1:], offsets[1:], added[1:]
    if len(tokens) > 1 and added[-1] and not added[-2] and (tokens[-1] == tokens[-2] or not closed):
        tokens, offsets, added = tokens[:-1], offsets[:-1], added[:-1]
    lead = added.index(False) if False in added else len(added)
    ends = [0] * lead
    for index in range(lead, len(tokens)):
        ends.append(len(text) if added[index] else max(offsets[index][1], ends[-1] if ends else 0))
    return tokens, ends, lead


def prompt_tokens(tokenizer: Any, prompt: str, templated: bool) -> tuple[int, ...]:
    """A prompt to continue, without any end token that the tokenizer would add."""
    return tuple(_tokenize(tokenizer, prompt, templated, closed=False)[0])
