"""`lesion.nll`: the sweep's scoring, for a model in the user's own code."""

from collections.abc import Iterable, Mapping
from numbers import Integral
from typing import Any

import numpy as np

from lesion.core.batching import batches
from lesion.core.errors import LesionError
from lesion.core.requests import Floats, Span, span_means
from lesion.engines.hf.engine import TransformersEngine
from lesion.engines.protocol import Job
from lesion.metrics.tokens import encode
from lesion.routing.contexts import RECORDING, ablation, condition_for
from lesion.routing.sites import find_routers


def nll(
    model: Any, items: Iterable[Any], masks: Iterable[Any] = ({},), tokenizer: Any = None, operator: str = "mask"
) -> Floats:
    """The mean NLL per token of each item under each mask, as an array of [mask, item].

    An item is a text, a `(prompt, completion)` pair, of which the completion is scored, or a list of token ids.
    A mask is `{layer: [expert, ...]}`, one list for every MoE layer, or `{}` for the baseline.
    """
    routers = find_routers(model)
    if isinstance(items, str) or isinstance(masks, Mapping | str):
        raise LesionError("items and masks are lists. Put a single one in brackets: lesion.nll(model, [text], [mask]).")
    if model in RECORDING:
        raise LesionError("lesion.record would count lesion.nll's self-test too. Record a plain forward pass instead.")
    conditions = [condition_for(routers, {} if mask is None else mask, ablation(operator)) for mask in masks]
    vocabulary = len(model.get_input_embeddings().weight)
    spans = [_span(index, item, tokenizer, vocabulary) for index, item in enumerate(items)]
    means = np.empty((len(conditions), len(spans)))
    if not means.size:
        return means
    lengths = [len(span.tokens) for span in spans]
    engine = TransformersEngine(model, [span.tokens for span in spans], sum(lengths) * len(conditions))
    groups = batches(lengths, engine.setup.batch_tokens, not engine.setup.packed)
    jobs = [Job([spans[index] for index in group], conditions) for group in groups]
    for group, job, scores in zip(groups, jobs, engine.score(jobs, lambda _: None), strict=True):
        means[:, group] = span_means(scores, job.spans)
    return means


def _span(index: int, item: Any, tokenizer: Any, vocabulary: int) -> Span:
    parts: Any = ["", item] if isinstance(item, str) else item.tolist() if hasattr(item, "tolist") else item
    kinds = set(map(type, parts)) if isinstance(parts, list | tuple) else {object}
    if all(issubclass(kind, Integral) for kind in kinds):
        span = Span(tuple(parts))
    elif all(issubclass(kind, str) for kind in kinds) and len(parts) == 2:
        if tokenizer is None:
            raise LesionError("Text items need a tokenizer. Pass tokenizer=, or give lists of token ids.")
        span = encode(tokenizer, *parts).span
    else:
        raise LesionError(f"Item {index} is not a text, a (prompt, completion) pair or a list of token ids.")
    if span.scored < 1:
        raise LesionError(f"Item {index} has no token to score: the first token is never scored. Lengthen or drop it.")
    if min(span.tokens) < 0 or max(span.tokens) >= vocabulary:
        raise LesionError(f"Item {index} has a token id outside 0 to {vocabulary - 1}. Use the model's own tokenizer.")
    return span
