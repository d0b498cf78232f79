"""Where a model's thinking ends and the body of its reply begins."""

import re

TAGS = {
    "<think>": "</think>",  # DeepSeek, Qwen, GLM and most others
    "<|START_THINKING|>": "<|END_THINKING|>",  # Command
    "<|channel>thought": "<channel|>",  # Gemma 4
    "[THINK]": "[/THINK]",  # Mistral
    "<mm:think>": "</mm:think>",  # MiniMax
    "<seed:think>": "</seed:think>",
    "◁think▷": "◁/think▷",  # Kimi
    " to=self<|message|>": " to=user<|message|>",  # Muse
    "<|content_thinking|>": "<|content_text|>",  # Inkling
}
# gpt-oss writes in channels, of which only the final one is meant for the user.
OPENING = "|".join([*map(re.escape, TAGS), r"<\|channel\|>(?!final)"])
CLOSING = "|".join([*map(re.escape, TAGS.values()), r"<\|channel\|>final.{0,40}?<\|message\|>"])
MARKER = re.compile(f"(?P<opening>{OPENING})|{CLOSING}")
BODY_TAGS = re.compile(r"<\|(?:START|END)_(?:TEXT|RESPONSE)\|>|<\|return\|>")
"""They frame the body, and not every tokenizer calls them special."""


def left_open(prompt: str) -> str | None:
    """The marker with which a prompt ends, if it leaves the model thinking."""
    return next((opening for opening in TAGS if prompt.rstrip().endswith(opening)), None)


def body_start(prompt: str, reply: str) -> int | None:
    """None if the reply ends inside its thinking. Both texts keep their special tokens."""
    markers = list(MARKER.finditer(reply))
    if not markers:
        return None if left_open(prompt) else 0
    return None if markers[-1]["opening"] else markers[-1].end()
