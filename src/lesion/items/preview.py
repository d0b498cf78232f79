"""A drawn item as the model will get it."""

from itertools import groupby
from typing import Any

from lesion.metrics.cases import Case
from lesion.records.base import Record


class Part(Record):
    text: str
    scored: bool


class Preview(Record):
    item: str
    parts: list[Part]
    """In order. The options of a choice are one scored part, and a prompt to continue has none."""
    generated: bool
    cut: bool


def preview(case: Case, tokenizer: Any) -> Preview:
    """Decoded from the very tokens that are sent, special ones included."""

    def part(tokens: tuple[int, ...], scored: bool) -> Part:
        return Part(text=tokenizer.decode(list(tokens), clean_up_tokenization_spaces=False), scored=scored)

    if case.prompt:
        parts = [part(case.prompt.tokens, False)]
    elif len(case.spans) == 1:
        span, skipped = case.spans[0], set(case.skipped)
        counts = [index >= span.start and index - span.start not in skipped for index in range(len(span.tokens))]
        runs = groupby(zip(span.tokens, counts, strict=True), key=lambda pair: pair[1])
        parts = [part(tuple(token for token, _ in run), scored) for scored, run in runs]
    else:
        first = case.spans[0]
        endings = [part(span.tokens[span.start :], True).text for span in case.spans]
        parts = [part(first.tokens[: first.start], False), Part(text=" |".join(endings), scored=True)]
    return Preview(item=case.item.id, parts=parts, generated=case.prompt is not None, cut=case.cut)
