"""An item made ready for one metric and one tokenizer."""

import hashlib
from dataclasses import dataclass, field, replace
from string import ascii_uppercase
from typing import Any

from lesion.core.errors import LesionError
from lesion.core.hashing import seed_for
from lesion.core.requests import Prompt, Span
from lesion.metrics import prompts
from lesion.metrics.chat import Chat, Message, asks_for_thinking, turns
from lesion.metrics.registry import Accuracy, Likelihood, find_metric
from lesion.metrics.tokens import Encoded, encode, encode_messages, prompt_tokens
from lesion.study.corpus import Corpus, Pass
from lesion.study.formats import Item

DEFAULT_MAX_TOKENS, DEFAULT_CONVERSATION_TOKENS = 256, 1024
THINKING_TOKENS = 2048
"""Added to a metric's own `max_new_tokens` when thinking is asked for."""


@dataclass(frozen=True)
class Recipe:
    """A pass's settings for one axis."""

    metric: str = "nll"
    max_tokens: int = DEFAULT_MAX_TOKENS
    chat: bool | None = None
    """None uses the template for conversations only."""
    shots: int = 0
    generate: bool = False
    max_new_tokens: int = 0
    temperature: float = 0.0
    stop: list[str] | None = None
    chat_options: dict[str, Any] = field(default_factory=dict)
    conversation_tokens: int = DEFAULT_CONVERSATION_TOKENS
    """`max_tokens`, for an item that is a conversation."""

    @staticmethod
    def of(corpus: Corpus, axis: str) -> "Recipe":
        recipe = Recipe(
            max_tokens=corpus.setting("max_tokens", axis, DEFAULT_MAX_TOKENS),
            conversation_tokens=corpus.setting("max_tokens", axis, DEFAULT_CONVERSATION_TOKENS),
            chat=corpus.setting("chat", axis, True if corpus.chat_options else None),
            chat_options=corpus.chat_options,
        )
        if not isinstance(corpus, Pass):
            return recipe
        name = corpus.setting("metric", axis, "nll")
        metric, recipe = find_metric(name), replace(recipe, metric=name, shots=corpus.setting("shots", axis, 0))
        if isinstance(metric, Likelihood):
            return recipe
        generate = name != "choice" or corpus.setting("generate", axis, False)
        room = metric.max_new_tokens + (THINKING_TOKENS if asks_for_thinking(corpus.chat_options) else 0)
        return replace(
            recipe,
            chat=corpus.setting("chat", axis, True),
            generate=generate,
            max_new_tokens=corpus.setting("max_new_tokens", axis, room) if generate else 0,
            temperature=corpus.setting("temperature", axis, 0.0),
            stop=corpus.setting("stop", axis),
        )


@dataclass
class Case:
    """Holds one span (a likelihood), one for each option (a choice), or a prompt (a generation)."""

    pass_name: str
    axis: str
    metric: str
    item: Item
    spans: list[Span] = field(default_factory=list)
    prompt: Prompt | None = None
    pieces: list[str] = field(default_factory=list)
    cut: bool = False
    skipped: list[int] = field(default_factory=list)
    """Which of the span's scored tokens, numbered from 0, do not count: those between the assistant's turns."""

    @property
    def length(self) -> int:
        """Tokens that one condition costs, at most."""
        if self.prompt:
            return len(self.prompt.tokens) + self.prompt.max_new_tokens
        return sum(len(row) + 1 for row in {span.tokens[:-1] for span in self.spans})

    @property
    def request(self) -> tuple[Any, ...]:
        return tuple(span.tokens for span in self.spans) or (self.prompt and self.prompt.tokens,)

    @property
    def fingerprint(self) -> str:
        item = self.item
        described = (item.id, item.group, item.answer, item.tests, self.pieces, self.spans, self.prompt)
        if self.skipped:
            return _short_hash((*described, self.skipped))
        return _short_hash(described)


def _short_hash(described: tuple[Any, ...]) -> str:
    return hashlib.sha256(ascii(described).encode()).hexdigest()[:16]


def make_case(
    pass_name: str, axis: str, recipe: Recipe, item: Item, examples: list[Item], tokenizer: Any, seed: int
) -> Case:
    metric, case = find_metric(recipe.metric), Case(pass_name, axis, recipe.metric, item)
    template = Chat(tokenizer, recipe.chat_options)
    chat = template if recipe.chat and tokenizer.chat_template else None
    if isinstance(metric, Likelihood):
        encoded = _likelihood(metric, recipe, item, examples, tokenizer, chat)
        case.spans, case.pieces, case.cut, case.skipped = [encoded.span], encoded.pieces, encoded.cut, encoded.skipped
        return case
    templated = chat is not None
    shown, question = _worked(metric, recipe, examples, templated), metric.ask(item, templated)
    if recipe.generate:
        asked = chat.to_generate(_messages(shown, question)) if chat else prompts.with_examples(shown, question)
        usual_stops = [] if chat else prompts.plain_stops(recipe.metric, item)
        case.prompt = Prompt(
            prompt_tokens(tokenizer, asked, templated),
            recipe.max_new_tokens,
            tuple(usual_stops if recipe.stop is None else recipe.stop),
            recipe.temperature,
            seed_for(seed, axis, item.id),
        )
    else:
        asked = (
            chat.to_score(_messages(shown, question)) + "Answer:" if chat else prompts.with_examples(shown, question)
        )
        letters = ascii_uppercase[: len(item.options)]
        case.spans = [encode(tokenizer, asked, f" {letter}", None, templated).span for letter in letters]
    return case


def _worked(metric: Accuracy, recipe: Recipe, examples: list[Item], chat: bool) -> list[tuple[str, str]]:
    return [(metric.ask(each, chat), prompts.worked_answer(recipe.metric, each, chat)) for each in examples]


def _messages(examples: list[tuple[str, str]], question: str) -> list[Message]:
    return turns(*(text for example in examples for text in example), question)


def _likelihood(
    metric: Likelihood, recipe: Recipe, item: Item, examples: list[Item], tokenizer: Any, chat: Chat | None
) -> Encoded:
    if item.messages and metric.scores_turns:
        if examples:
            raise LesionError("`shots` cannot go before a conversation, which has its own turns. Remove it.")
        templated = recipe.chat is not False
        return encode_messages(tokenizer, item.messages, recipe.conversation_tokens, recipe.chat_options, templated)
    (before, scored), shown = metric.parts(item), [metric.parts(each) for each in examples]
    if not chat:
        return encode(tokenizer, prompts.with_examples(shown, before), scored, recipe.max_tokens)
    shown = [(asked or prompts.REQUEST_FOR_TEXT, answered) for asked, answered in shown]
    asked, room = chat.to_score(_messages(shown, before or prompts.REQUEST_FOR_TEXT)), recipe.max_tokens
    if not before:  # the request is no part of the item
        room += len(prompt_tokens(tokenizer, asked, templated=True))
    return encode(tokenizer, asked, scored, room, templated=True)


def as_given(tokenizer: Any, question: str) -> tuple[int, ...]:
    """A question as the model gets it for generation: in its chat template, if it has one."""
    templated = bool(tokenizer.chat_template)
    return prompt_tokens(tokenizer, Chat(tokenizer).to_generate(turns(question)) if templated else question, templated)
