"""An item made ready for one metric and one tokenizer."""

import hashlib
from dataclasses import dataclass, field
from string import ascii_uppercase
from typing import Any

from lesion.core.hashing import seed_for
from lesion.core.requests import Prompt, Span
from lesion.metrics import prompts
from lesion.metrics.registry import Likelihood, find_metric
from lesion.metrics.tokens import encode, prompt_tokens
from lesion.study.corpus import Corpus, Pass
from lesion.study.formats import Item

DEFAULT_MAX_TOKENS = 256


@dataclass(frozen=True)
class Recipe:
    """A pass's settings for one axis."""

    metric: str = "nll"
    max_tokens: int = DEFAULT_MAX_TOKENS
    chat: bool = False
    shots: int = 0
    generate: bool = False
    max_new_tokens: int = 0
    temperature: float = 0.0
    stop: list[str] | None = None

    @staticmethod
    def of(corpus: Corpus, axis: str) -> "Recipe":
        max_tokens = corpus.setting("max_tokens", axis, DEFAULT_MAX_TOKENS)
        if not isinstance(corpus, Pass):
            return Recipe(max_tokens=max_tokens)
        name, shots = corpus.setting("metric", axis, "nll"), corpus.setting("shots", axis, 0)
        metric = find_metric(name)
        if isinstance(metric, Likelihood):
            return Recipe(name, max_tokens, corpus.setting("chat", axis, False), shots)
        generate = name != "choice" or corpus.setting("generate", axis, False)
        new_tokens = corpus.setting("max_new_tokens", axis, metric.max_new_tokens) if generate else 0
        chat, temperature = corpus.setting("chat", axis, True), corpus.setting("temperature", axis, 0.0)
        return Recipe(name, max_tokens, chat, shots, generate, new_tokens, temperature, corpus.setting("stop", axis))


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
    chat = recipe.chat and bool(tokenizer.chat_template)
    if isinstance(metric, Likelihood):
        before, scored = metric.parts(item)
        chat = chat and bool(before)
        before = prompts.conversation(tokenizer, [metric.parts(each) for each in examples], before, chat)
        encoded = encode(tokenizer, before, scored, recipe.max_tokens, chat)
        case.spans, case.pieces, case.cut = [encoded.span], encoded.pieces, encoded.cut
        return case
    shown = [(metric.ask(each, chat), prompts.worked_answer(recipe.metric, each, chat)) for each in examples]
    asked = prompts.conversation(tokenizer, shown, metric.ask(item, chat), chat)
    if recipe.generate:
        stop = recipe.stop if recipe.stop is not None else [] if chat else prompts.plain_stops(recipe.metric, item)
        tokens = prompt_tokens(tokenizer, asked, chat)
        case.prompt = Prompt(
            tokens, recipe.max_new_tokens, tuple(stop), recipe.temperature, seed_for(seed, axis, item.id)
        )
    else:
        asked += "Answer:" * chat
        letters = ascii_uppercase[: len(item.options)]
        case.spans = [encode(tokenizer, asked, f" {letter}", None, chat, closed=False).span for letter in letters]
    return case
