"""Tokens as a reader sees them."""

from collections.abc import Sequence
from typing import Any

from tokenizers.decoders import DecodeStream


def token_pieces(tokenizer: Any, tokens: Sequence[int]) -> list[str]:
    """The text that each token adds. A character of several tokens goes to the last, and the others are empty."""
    stream, backend = DecodeStream(skip_special_tokens=False), tokenizer.backend_tokenizer
    return [stream.step(backend, token) or "" for token in tokens]
