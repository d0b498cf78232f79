"""Show that a pruned checkpoint scores tokens as its source does under the mask."""

import gc
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from lesion.core.batching import batches
from lesion.core.conditions import BASELINE, Condition
from lesion.core.errors import LesionError, RunError
from lesion.core.experts import ExpertSet
from lesion.core.requests import Floats, Span
from lesion.engines.checkpoint import Checkpoint
from lesion.engines.choice import Needs, open_engine, require_capable
from lesion.engines.hf.opening import place
from lesion.engines.protocol import Engine, Job, Options
from lesion.metrics.tokens import encode
from lesion.records.pruning import Proof

TEXTS = (
    "The ferry left an hour late, so we ate our sandwiches on the pier and watched the gulls.",
    "def mean(values):\n    return sum(values) / len(values)  # 3 + 4 = 7\n",
    "El mercado abre temprano. Le marché ouvre tôt. Рынок открывается рано.",
    "市场很早就开门了。市場は朝早く開きます。يفتح السوق في الصباح الباكر.",
)
"""Model-written."""
TOKENS = 24
AGREEING = 0.8
"""The share of tokens that must agree. Rounding can flip a near-tied routing choice, and move the rest of that text."""
TOLERANCE, HALF_PRECISION_TOLERANCE = 1e-3, 0.2


@dataclass(frozen=True)
class Reference:
    """The source's NLL of each token."""

    dtype: str
    options: Options
    spans: list[Span]
    baseline: Floats
    masked: Floats


@contextmanager
def opened(checkpoint: Checkpoint, options: Options, spans: Sequence[Span]) -> Iterator[Engine]:
    lengths = [len(span.tokens) for span in spans]
    needs = Needs(2 * sum(lengths), max(lengths))
    require_capable("transformers", checkpoint, options, needs)
    with closing(open_engine("transformers", checkpoint, options, needs, [span.tokens for span in spans])) as engine:
        yield engine


def measure_source(checkpoint: Checkpoint, dropped: ExpertSet, options: Options) -> Reference:
    """In float32 where it can be had: in half precision, rounding is as large as the effect of a small family."""
    spans, conditions = _spans(checkpoint), [BASELINE, Condition("the dropped experts", dropped)]
    exact = Checkpoint(checkpoint.name, checkpoint.commit or "main", "float32", checkpoint.remote_code)
    for how in (_streaming(exact, options), options):
        # A model may not stream, and twice its size may not fit. Any other cause will show again.
        with suppress(LesionError):
            return Reference("float32", how, spans, *_token_nll(exact, how, spans, conditions))
    try:
        return Reference(checkpoint.dtype_name, options, spans, *_token_nll(checkpoint, options, spans, conditions))
    except LesionError as error:
        raise type(error)(f"{error} Or pass --no-proof, to prune without running the model.") from error


def _streaming(checkpoint: Checkpoint, options: Options) -> Options:
    """The proof needs each layer once, so holding them all would gain nothing."""
    placement = place(checkpoint, options)
    enough = placement.footprint.streamed(placement.device) + placement.footprint.least_room(placement.device)
    return replace(options, memory=min(enough, options.memory or enough), device_map=False)


def prove(folder: Path, reference: Reference, remote_code: bool) -> Proof:
    gc.collect()  # the source's model, which its hooks keep in cycles
    pruned = Checkpoint(str(folder), dtype=reference.dtype, remote_code=remote_code)
    gaps = np.abs(_token_nll(pruned, reference.options, reference.spans, [BASELINE])[0] - reference.masked)
    tolerance = TOLERANCE if reference.dtype == "float32" else HALF_PRECISION_TOLERANCE
    if not np.isfinite(gaps).all() or np.quantile(gaps, AGREEING) > tolerance:
        raise RunError(
            f"The pruned model differs from the masked one, by up to {gaps.max():.2g} nats a token, so it was not "
            "kept. Mask the experts as the model runs, with lesion.mask."
        )
    return Proof(
        dtype=reference.dtype,
        texts=len(reference.spans),
        tokens=len(gaps),
        median_gap=float(np.median(gaps)),
        largest_gap=float(gaps.max()),
        median_effect=float(np.median(np.abs(reference.masked - reference.baseline))),
    )


def _spans(checkpoint: Checkpoint) -> list[Span]:
    """The texts, and as many runs of random tokens, which reach experts that ordinary text does not."""
    tokenizer = checkpoint.tokenizer
    written = [encode(tokenizer, "", text, TOKENS).span for text in TEXTS]
    ordinary = np.setdiff1d(np.arange(tokenizer.vocab_size), tokenizer.all_special_ids)
    drawn = np.random.default_rng(0).choice(ordinary, (len(TEXTS), TOKENS)).tolist()
    return [Span(tuple(tokens)) for tokens in drawn] + [span for span in written if span.scored > 0]


def _token_nll(checkpoint: Checkpoint, options: Options, spans: list[Span], conditions: list[Condition]) -> Floats:
    """[condition, token]."""
    with opened(checkpoint, options, spans) as engine:
        groups = batches([len(span.tokens) for span in spans], engine.setup.batch_tokens, not engine.setup.packed)
        jobs = [Job([spans[index] for index in group], conditions) for group in groups]
        # Batches take the longest first, so the order of tokens is the same however they are cut.
        return np.concatenate(list(engine.score(jobs, lambda _: None)), axis=1)
