"""Text to scored spans."""

from bisect import bisect_left, bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

from lesion.core.errors import LesionError
from lesion.core.requests import Span
from lesion.metrics.chat import Chat, Message, Region, plain_transcript, trained_start

CHARACTERS_PER_TOKEN = 64
"""More than tokens average in any text, so that a book need not be tokenized to keep its first page."""


@dataclass(frozen=True)
class Encoded:
    span: Span
    pieces: list[str]
    """The text that each counted token adds. Empty where a token ends inside a character."""
    cut: bool
    skipped: list[int] = field(default_factory=list)
    """As in `Case`."""


@dataclass(frozen=True)
class Tokenized:
    tokens: list[int]
    ends: list[int]
    """Where each token ends in the text."""
    lead: int
    """How many tokens only say that a text begins."""


def encode(
    tokenizer: Any, prompt: str, completion: str, max_tokens: int | None = None, templated: bool = False
) -> Encoded:
    """Tokenize both together, and score the tokens that end inside the completion. A plain text has no prompt."""
    text = prompt + completion
    return _encode(tokenizer, text, [(len(prompt), len(text))], max_tokens, templated)


def encode_messages(
    tokenizer: Any,
    messages: Sequence[Message],
    max_tokens: int | None = None,
    options: Mapping[str, Any] | None = None,
    templated: bool = True,
) -> Encoded:
    """A conversation, of which only the assistant's words count: not the user's, nor the template's own tokens."""
    chat, templated = Chat(tokenizer, options or {}), templated and bool(tokenizer.chat_template)
    text, regions = chat.transcript(messages) if templated else plain_transcript(messages)
    return _encode(tokenizer, text, regions or [(len(text), len(text))], max_tokens, templated)


def _encode(tokenizer: Any, whole: str, regions: list[Region], max_tokens: int | None, templated: bool) -> Encoded:
    text = whole if max_tokens is None else whole[: regions[0][0] + CHARACTERS_PER_TOKEN * max_tokens]
    found = _tokenize(tokenizer, text, templated)
    counted = sorted({index for region in regions for index in _within(found, region) if index})
    if not counted:
        return Encoded(Span(tuple(found.tokens), max(1, len(found.tokens))), [], cut=False)
    start, end, dropped = counted[0], counted[-1] + 1, 0
    if max_tokens is not None and end > max_tokens:
        # The completion gives way down to half the room; then the prompt loses its beginning.
        end = min(end, max(max_tokens, start + max_tokens // 2))
        dropped = end - max_tokens
    cut = end <= counted[-1] or dropped > 0 or len(text) < regions[-1][1]
    counted = counted[: bisect_left(counted, end)]
    lead = min(found.lead, start - dropped)
    tokens = found.tokens[:lead] + found.tokens[lead + dropped : counted[-1] + 1]
    pieces = [text[found.ends[index - 1] : found.ends[index]] for index in counted]
    skipped = sorted(set(range(counted[-1] - start)) - {index - start for index in counted})
    return Encoded(Span(tuple(tokens), start - dropped), pieces, cut, skipped)


def _within(found: Tokenized, region: Region) -> range:
    """The tokens that hold any of these characters."""
    (start, stop), ends = region, found.ends
    if start == stop or not ends:
        return range(0)
    last = ends[min(bisect_left(ends, stop), len(ends) - 1)]
    return range(bisect_right(ends, start) if start else found.lead, bisect_right(ends, last))


def _tokenize(tokenizer: Any, text: str, templated: bool) -> Tokenized:
    """With one start, as the model was trained, and without any end token that the tokenizer would add."""
    if not getattr(tokenizer, "is_fast", False):
        raise LesionError("lesion needs a fast tokenizer, which knows where tokens end. Load it with AutoTokenizer.")
    found = tokenizer(text, add_special_tokens=not templated, return_offsets_mapping=True, verbose=False)
    own = [index for index, sequence in enumerate(found.sequence_ids()) if sequence is not None]
    ids, offsets = found["input_ids"], found["offset_mapping"]
    tokens, ends = [ids[index] for index in own], [offsets[index][1] for index in own]
    start = ids[: own[0]] if own else []
    if not start and (opening := trained_start(tokenizer)):
        start = tokenizer(opening, add_special_tokens=False)["input_ids"]
    ends = list(accumulate(ends, max))
    if tokens[: len(start)] == start:  # the text brought its own
        return Tokenized(tokens, ends, len(start))
    if templated:
        return Tokenized(tokens, ends, 0)
    return Tokenized(start + tokens, [0] * len(start) + ends, len(start))


def prompt_tokens(tokenizer: Any, prompt: str, templated: bool) -> tuple[int, ...]:
    """A prompt to continue."""
    return tuple(_tokenize(tokenizer, prompt, templated).tokens)
