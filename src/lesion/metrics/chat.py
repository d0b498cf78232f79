"""Conversations as a model's own chat template writes them."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from jinja2 import Environment

from lesion.core import thinking
from lesion.core.errors import LesionError, first_line, suggest

Message = Mapping[str, Any]
Region = tuple[int, int]
"""Characters of a text, as in a slice."""

TODAY = re.compile(r"""strftime_now\(\s*(['"])(.*?)\1\s*\)""")
TEMPLATE_DATE = datetime(2026, 1, 1)
"""Some chat templates print today's date, which would change every prompt overnight."""
SWITCHES = ("enable_thinking", "thinking", "reasoning")
"""What templates call their switch for thinking. The first works in lesion for every model."""
LEVELS = {"reasoning_effort": "none", "reasoning_strength": "none", "thinking_mode": "chat"}
"""Options that ask for thinking, unless they have this value."""
WRITTEN = ("content", "reasoning_content", "reasoning", "thinking")
"""The keys of a message that hold what its author wrote."""
BEGIN, END = "\ufdd0", "\ufdd1"
"""Unicode sets these aside for a program's own use, so no text has them."""
GLM_START = "[gMASK]<sop>"
EMPTY_THINKING = rf"(?:{thinking.OPENING})\s*(?:{thinking.CLOSING})\s*"


def asks_for_thinking(options: Mapping[str, Any]) -> bool:
    switches = [options[name] for name in SWITCHES if name in options]
    if switches:
        return any(switches)
    return any(str(options[name]).lower() != off for name, off in LEVELS.items() if name in options)


def turns(*texts: str) -> list[Message]:
    """The user and the assistant, in turn."""
    return [{"role": "assistant" if index % 2 else "user", "content": text} for index, text in enumerate(texts)]


@dataclass(frozen=True)
class Chat:
    tokenizer: Any
    options: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not self.options:
            return
        if not self.tokenizer.chat_template:
            raise LesionError("`chat_options` is set, but the model has no chat template. Remove it.")
        known = _variables(self.tokenizer.get_chat_template()) | {SWITCHES[0]}
        for name in self.options:
            if name not in known:
                raise LesionError(
                    f"`chat_options` has {name!r}, which the model's chat template never reads. "
                    + suggest(name, sorted(known))
                )

    def render(self, messages: Sequence[Message], reply: bool = False) -> str:
        settings: dict[str, Any] = dict.fromkeys(SWITCHES, asks_for_thinking(self.options))
        try:
            template = self.tokenizer.get_chat_template()
            settings["chat_template"] = TODAY.sub(lambda call: repr(TEMPLATE_DATE.strftime(call[2])), template)
            return self.tokenizer.apply_chat_template(
                list(messages), tokenize=False, add_generation_prompt=reply, **{**settings, **self.options}
            )
        except Exception as error:  # a template may raise anything
            fix = "Mend `chat_options`, or set" if self.options else "Set"
            raise LesionError(
                f"The model's chat template failed: {first_line(error)}. {fix} `chat = false`."
            ) from error

    def to_generate(self, messages: Sequence[Message]) -> str:
        """Unless thinking is asked for, the reply begins in its body, even where the template has no switch."""
        prompt = self.render(messages, reply=True)
        if asks_for_thinking(self.options):
            return prompt
        way = self._way_to_body()
        return prompt + way if way.strip() else prompt  # a space belongs to the model's first token

    def to_score(self, messages: Sequence[Message]) -> str:
        """All that comes before the first word of the reply's body."""
        return self.render(messages, reply=True) + self._way_to_body()

    def _way_to_body(self) -> str:
        """What lies between the generation prompt and a reply's body, found by having the template write a reply."""
        prompt = self.render(turns(BEGIN), reply=True).rpartition(BEGIN)[2]
        before, found, _ = self.render(turns(BEGIN, END)).rpartition(BEGIN)[2].partition(END)
        written = before if found else ""
        if written.startswith(prompt) and not thinking.left_open(written):
            way = written[len(prompt) :]
            # Some models that never think have templates that put empty thinking into past replies.
            return way if asks_for_thinking(self.options) else re.sub(f"^{EMPTY_THINKING}", "", way)
        closing = ""
        if opening := thinking.left_open(prompt):
            closing = f"\n{thinking.TAGS[opening]}\n\n" if prompt.endswith("\n") else thinking.TAGS[opening]
        header = re.sub(rf"{EMPTY_THINKING}\Z", "", prompt + closing)
        return closing + (written[len(header) :] if written.startswith(header) else "")

    def transcript(self, messages: Sequence[Message]) -> tuple[str, list[Region]]:
        """The whole conversation, and where the assistant's words stand in it."""
        text = self.render(messages)
        for trimmed in (False, True):  # a template may trim a turn
            marked = self.render([_marked(message, trimmed) for message in messages])
            unmarked, regions = _regions(marked)
            if unmarked == text:
                return text, regions
        raise LesionError(
            "The model's chat template rewrites the assistant's turns, so they cannot be found in its text. "
            "Set `chat = false`."
        )


def plain_transcript(messages: Sequence[Message]) -> tuple[str, list[Region]]:
    """For a model without a template."""
    marked = [_marked(message, trimmed=False) for message in messages]
    return _regions("\n\n".join(f"{each['role'].capitalize()}: {each.get('content') or ''}" for each in marked))


def _marked(message: Message, trimmed: bool) -> Message:
    """Thinking and body are marked apart, since templates move or drop the thinking."""
    if message["role"] != "assistant":
        return message

    def mark(part: str) -> str:
        if not part.strip():
            return part
        words = part.strip() if trimmed else part
        return part.replace(words, BEGIN + words + END, 1)

    marked = dict(message)
    for key in WRITTEN:
        if isinstance(message.get(key), str):
            parts = re.split(f"({thinking.OPENING}|{thinking.CLOSING})", message[key])
            parts[::2] = map(mark, parts[::2])
            marked[key] = "".join(parts)
    return marked


def _regions(marked: str) -> tuple[str, list[Region]]:
    text, regions = "", []
    for index, part in enumerate(re.split(f"{BEGIN}(.*?){END}", marked, flags=re.DOTALL)):
        if index % 2:
            regions.append((len(text), len(text) + len(part)))
        text += part
    return text, regions


def _variables(template: str) -> set[str]:
    """The names that a template looks up, and a few of Jinja's own words."""
    words = [(kind, value) for _, kind, value in Environment().lex(template) if kind != "whitespace"]
    pairs = zip(words, words[1:], strict=False)
    return {value for (_, before), (kind, value) in pairs if kind == "name" and before not in (".", "|")}


def trained_start(tokenizer: Any) -> str:
    """What the model saw at the start of every text. Some tokenizers leave it to their chat template to add."""
    bos = tokenizer.bos_token or ""
    if type(tokenizer).__name__.startswith("Gemma"):
        return bos
    if not tokenizer.chat_template:
        return ""
    try:
        sample = Chat(tokenizer).render(turns("?", "!", "?")).lstrip()
    except LesionError:  # a broken template must not stop plain text
        return ""
    if "bos_token" in tokenizer.get_chat_template() and bos and sample.startswith(bos):
        return bos
    # One that is spelled out and comes again marks turns, whatever the tokenizer calls it.
    return next((start for start in (bos, GLM_START) if start and sample.rfind(start) == 0), "")
