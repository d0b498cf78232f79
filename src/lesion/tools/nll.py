"""`lesion.nll`: the sweep's scoring, for a model in the user's own code."""

from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
import torch

from lesion.core.batching import batches
from lesion.core.conditions import Condition
from lesion.core.errors import LesionError
from lesion.core.requests import Floats, Span, span_means
from lesion.engines.hf.engine import TransformersEngine
from lesion.engines.protocol import Job
from lesion.engines.weights.inventory import require_finite
from lesion.metrics.tokens import encode, encode_messages
from lesion.routing.contexts import ablation, condition_for
from lesion.routing.recording import RECORDING
from lesion.routing.settings import returning_logits_only
from lesion.routing.sites import find_routers
from lesion.routing.wrappers import language_model

ROLES = ("system", "developer", "user", "assistant", "tool")


class Item(NamedTuple):
    span: Span
    skipped: Sequence[int]
    """Among the scored tokens, those that do not count."""


def nll(
    model: Any,
    items: Iterable[Any],
    masks: Iterable[Any] = ({},),
    tokenizer: Any = None,
    operator: str = "mask",
    chat_options: Mapping[str, Any] | None = None,
) -> Floats:
    """The mean NLL per token of each item under each mask, as an array of [mask, item].

    An item is a text, a `(prompt, completion)` pair, of which the completion is scored, a list of token ids, or chat
    messages, of which the assistant's words are scored. `chat_options` go to the chat template.
    A mask is `{layer: [expert, ...]}`, one list for every MoE layer, or `{}` for the baseline.
    """
    if tokenizer is None:
        tokenizer = getattr(model, "tokenizer", None)  # a pipeline has one
    model = language_model(model)
    routers = find_routers(model)
    if isinstance(items, Mapping | str) or isinstance(masks, Mapping | str):
        raise LesionError("items and masks are lists. Put a single one in brackets: lesion.nll(model, [text], [mask]).")
    if routers.backbone in RECORDING:
        raise LesionError("lesion.record would count lesion.nll's self-test too. Record a plain forward pass instead.")
    conditions = [condition_for(routers, {} if mask is None else mask, ablation(operator)) for mask in masks]
    encoded = [_encoded(index, item, tokenizer, chat_options) for index, item in enumerate(items)]
    for index, (span, _) in enumerate(encoded):
        _require_scorable(index, span, len(model.get_input_embeddings().weight))
    if not (conditions and encoded):
        return np.empty((len(conditions), len(encoded)))
    with torch.compiler.set_stance("force_eager"), returning_logits_only(model):
        try:
            return _scores(model, encoded, conditions)
        except LesionError:
            require_finite("the model", model.named_parameters())  # the true cause, if there is one
            raise


def _scores(model: Any, items: list[Item], conditions: list[Condition]) -> Floats:
    lengths = [len(item.span.tokens) for item in items]
    engine = TransformersEngine(model, [item.span.tokens for item in items], sum(lengths) * len(conditions))
    groups = batches(lengths, engine.setup.batch_tokens, not engine.setup.packed)
    jobs = [Job([items[index].span for index in group], conditions) for group in groups]
    means = np.empty((len(conditions), len(items)))
    for group, job, scores in zip(groups, jobs, engine.score(jobs, lambda _: None), strict=True):
        means[:, group] = span_means(scores, job.spans, [items[index].skipped for index in group])
    return means


def _encoded(index: int, item: Any, tokenizer: Any, chat_options: Mapping[str, Any] | None) -> Item:
    if isinstance(item, Mapping) and "messages" in item:
        item = item["messages"]
    parts: Any = ["", item] if isinstance(item, str) else item.tolist() if hasattr(item, "tolist") else item
    kinds = set(map(type, parts)) if isinstance(parts, list | tuple) else {object}
    if all(issubclass(kind, Integral) for kind in kinds):
        return Item(Span(tuple(parts)), ())
    is_chat = all(issubclass(kind, Mapping) for kind in kinds)
    if not is_chat and not (all(issubclass(kind, str) for kind in kinds) and len(parts) == 2):
        raise LesionError(
            f"Item {index} is not a text, a (prompt, completion) pair, a list of token ids or a list of chat messages."
        )
    if tokenizer is None:
        raise LesionError("Text items need a tokenizer. Pass tokenizer=, or give lists of token ids.")
    if not is_chat:
        return Item(encode(tokenizer, *parts).span, ())
    found = encode_messages(tokenizer, [_message(index, each) for each in parts], options=chat_options)
    if found.span.scored < 1:
        raise LesionError(
            f"Item {index} has no words of the `assistant`, which are all that is scored. Add or drop it."
        )
    return Item(found.span, found.skipped)


def _message(index: int, message: Mapping[str, Any]) -> Mapping[str, Any]:
    content = message.get("content")
    if isinstance(content, list) and all(isinstance(part, Mapping) and part.get("type") == "text" for part in content):
        content = "".join(part["text"] for part in content)
    if message.get("role") not in ROLES or not isinstance(content, str) or message.get("tool_calls"):
        raise LesionError(
            f"Item {index} has a message that cannot be scored. Each needs a `role` ({', '.join(ROLES)}) and a text "
            "as its `content`, with no images or tool calls."
        )
    return {**message, "content": content}


def _require_scorable(index: int, span: Span, vocabulary: int) -> None:
    if span.scored < 1:
        raise LesionError(f"Item {index} has no token to score: the first token is never scored. Lengthen or drop it.")
    if min(span.tokens) < 0 or max(span.tokens) >= vocabulary:
        raise LesionError(f"Item {index} has a token id outside 0 to {vocabulary - 1}. Use the model's own tokenizer.")
