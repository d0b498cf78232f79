"""A request's prompts and file, made ready for the model."""

from collections import Counter
from dataclasses import dataclass

from lesion.core.errors import LesionError
from lesion.core.hashing import seed_for
from lesion.core.requests import Prompt
from lesion.core.text import counted
from lesion.engines.checkpoint import Checkpoint
from lesion.items.sampling import unusable
from lesion.metrics.cases import Case, Recipe, as_given, make_case
from lesion.metrics.registry import find_metric
from lesion.metrics.tokens import prompt_tokens
from lesion.study.corpus import Pass
from lesion.study.items import Pool
from lesion.tools.trial.request import Request

NEW_TOKENS = 64
NAME = "data"
"""For the one pass, and its one axis."""


@dataclass(frozen=True)
class Drawn:
    metric: str
    cases: list[Case]
    left_out: dict[str, int]


def metrics_for(pool: Pool) -> list[str]:
    """The built-in metrics of accuracy that fit the file."""
    if any(item.options for item in pool.items):
        return ["choice"]
    return [name for name in ("code", "math") if any(getattr(item, find_metric(name).needs) for item in pool.items)][:1]


def make_prompts(request: Request, checkpoint: Checkpoint) -> list[Prompt]:
    tokenizer, new_tokens = checkpoint.tokenizer, request.max_new_tokens or NEW_TOKENS
    prompts = []
    for text in request.prompts:
        plain = request.chat is False
        tokens = prompt_tokens(tokenizer, text, templated=False) if plain else as_given(tokenizer, text)
        if checkpoint.context_length and len(tokens) + new_tokens > checkpoint.context_length:
            raise LesionError(
                f"A prompt of {len(tokens):,} tokens and {new_tokens:,} new ones do not fit the model's context of "
                f"{checkpoint.context_length:,}. Shorten it, or lower --max-new-tokens."
            )
        prompts.append(Prompt(tokens, new_tokens, temperature=request.temperature, seed=seed_for(request.seed, text)))
    return prompts


def draw(request: Request, metric: str, pool: Pool, checkpoint: Checkpoint) -> Drawn:
    needs = find_metric(metric).needs
    if not any(getattr(item, needs) for item in pool.items):
        raise LesionError(f"{pool.label} has no {needs}, which metric `{metric}` needs. Use another file or metric.")
    given = {"max_tokens": request.max_tokens, "max_new_tokens": request.max_new_tokens, "chat": request.chat}
    settings = {key: value for key, value in given.items() if value is not None}
    corpus = Pass.model_validate({"data": pool.label, "metric": metric, "temperature": request.temperature, **settings})
    recipe, left_out = Recipe.of(corpus, NAME), Counter(empty=pool.empty, repeated=pool.repeated)
    cases: dict[object, Case] = {}
    for item in pool.shuffled(request.seed):
        if len(cases) == request.items:
            break
        if not getattr(item, needs):
            left_out["empty"] += 1
            continue
        case = make_case(NAME, NAME, recipe, item, [], checkpoint.tokenizer, request.seed)
        if reason := unusable(case, checkpoint.context_length):
            left_out[reason] += 1
        elif cases.setdefault(case.request, case) is not case:
            left_out["repeated"] += 1
    if not cases:
        raise LesionError(f"{pool.label} leaves no usable item ({counted(+left_out)}). Use another file.")
    return Drawn(metric, list(cases.values()), dict(+left_out))
