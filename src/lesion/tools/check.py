"""`lesion check`: is this checkpoint supported, is its masking exact, and can it read?"""

import math
from contextlib import ExitStack, closing
from dataclasses import asdict

import torch
from torch import Tensor

from lesion.analysis.effects import NEAR_CHANCE_NLL
from lesion.core.conditions import BASELINE
from lesion.core.errors import LesionError
from lesion.core.requests import Span, span_means
from lesion.engines.checkpoint import Checkpoint
from lesion.engines.choice import open_transformers
from lesion.engines.hf.engine import TransformersEngine
from lesion.engines.protocol import Job, Options
from lesion.engines.quiet import quiet
from lesion.metrics.cases import as_given
from lesion.metrics.chat import Chat, turns
from lesion.metrics.prompts import REQUEST_FOR_TEXT
from lesion.metrics.tokens import encode
from lesion.records.check import ModelCheck, Reading
from lesion.routing.oracles import routing_kind, run_checks
from lesion.routing.sites import find_routers

PASSAGE = (
    "The river runs through the middle of the town, and most of the houses stand on its northern bank. In spring, "
    "when the snow melts in the mountains, the water rises and sometimes covers the lower fields. The farmers have "
    "learned to wait until the end of April before they plant anything there. In summer the river is slow and warm, "
    "and children swim near the old stone bridge while their parents sit in the shade and talk about the weather."
)
"""Model-written."""
QUESTION = "What is the capital of France?"
MOST_TOKENS = 128


@quiet()
def examine(checkpoint: Checkpoint, options: Options) -> ModelCheck:
    layout, notes = checkpoint.routers.layout, []
    ids = torch.randint(min(checkpoint.vocabulary, 5000), (2, 12), generator=torch.Generator().manual_seed(0))
    with closing(open_transformers(checkpoint, options, math.inf, ids.tolist())) as engine:
        kind, layers_checked, checks = _check_masking(engine, ids)
        reading = prompt = end_tokens = None
        try:
            tokenizer = checkpoint.tokenizer
        except LesionError as error:
            notes.append(f"Text was not tried. {error}")
        else:
            try:
                prompt = tokenizer.decode(as_given(tokenizer, QUESTION), clean_up_tokenization_spaces=False)
            except LesionError as error:  # a broken template must not hide the rest
                notes.append(str(error))
            reading = _read(engine, checkpoint, in_chat=bool(tokenizer.chat_template and prompt))
            end_tokens = [tokenizer.decode([token]) for token in checkpoint.end_tokens]
    return ModelCheck(
        model=checkpoint.name,
        architecture=checkpoint.config.model_type,
        dtype=checkpoint.dtype_name,
        quantization=checkpoint.quantization_on("transformers"),
        routing=kind,
        **asdict(layout),
        layers_checked=layers_checked,
        checks=checks,
        exact=all(checks.values()),
        tensors_used=len(checkpoint.inventory.sources),
        tensors_set_aside=checkpoint.inventory.set_aside,
        reading=reading,
        prompt=prompt,
        end_tokens=end_tokens,
        path=engine.setup.path,
        notes=[*engine.setup.notes, *notes],
    )


def _check_masking(engine: TransformersEngine, ids: Tensor) -> tuple[str, list[int], dict[str, bool]]:
    runner = engine.runner
    with ExitStack() as stack:
        if engine.streamed:  # only one layer fits, so the first MoE layer stands for all
            first = runner.routers.layout.layers[0]
            stack.enter_context(runner.hold(first))
            stack.enter_context(runner.stack.replaced(set(runner.running) - {first}))
        routers, ids = find_routers(runner.model), ids.to(runner.device)
        return routing_kind(runner.model, routers, ids), list(routers.layout.layers), run_checks(runner.model, ids)


def _read(engine: TransformersEngine, checkpoint: Checkpoint, in_chat: bool) -> Reading:
    tokenizer = checkpoint.tokenizer
    whole = encode(tokenizer, "", PASSAGE).span.tokens
    start = whole[: -len(tokenizer(PASSAGE, add_special_tokens=False)["input_ids"])]
    own = whole[len(start) :][: min(MOST_TOKENS, (checkpoint.context_length or 2 * MOST_TOKENS) // 2)]
    # The passage's first token is never scored, so that both figures are of the same tokens.
    spans = {"without": Span(own)}
    if opening := start or (() if tokenizer.bos_token_id is None else (tokenizer.bos_token_id,)):
        spans["with"] = Span((*opening, *own), len(opening) + 1)
    if in_chat:
        reply = encode(tokenizer, Chat(tokenizer).to_score(turns(REQUEST_FOR_TEXT)), PASSAGE, templated=True).span
        spans["chat"] = Span(reply.tokens[: reply.start + len(own)], reply.start + 1)
    if max(token for span in spans.values() for token in span.tokens) >= checkpoint.vocabulary:
        raise LesionError(f"The tokenizer of {checkpoint.name} has tokens that its model lacks. Save the model's own.")
    job = Job(list(spans.values()), [BASELINE])
    nll = dict(zip(spans, span_means(next(engine.score([job], lambda _: None)), job.spans)[0].tolist(), strict=True))
    chance = math.log(checkpoint.vocabulary)
    return Reading(
        chance=chance,
        start=tokenizer.decode(start),
        with_start=nll.get("with"),
        without_start=nll["without"],
        in_chat=nll.get("chat"),
        reads_plain_text=nll["with" if start else "without"] < NEAR_CHANCE_NLL * chance,
        reads_in_chat=nll.get("chat", chance) < NEAR_CHANCE_NLL * chance,
    )
