"""Generate under many conditions in one batch: decoding is bound by reading weights, so extra rows are nearly free."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessor, StoppingCriteria

from lesion.core.conditions import Condition
from lesion.core.patching import patched
from lesion.core.requests import Completion, NotFiniteError, Prompt
from lesion.engines.hf.runner import Runner
from lesion.routing.edits import compile_edits


class SeededSampling(LogitsProcessor):
    """The largest of logits plus Gumbel noise is a sample. An item gets the same noise under every condition."""

    def __init__(self, prompts: Sequence[Prompt], device: torch.device) -> None:
        self.streams = [torch.Generator(device).manual_seed(prompt.seed) for prompt in prompts]
        self.temperatures = torch.tensor([[prompt.temperature] for prompt in prompts], device=device)

    def __call__(self, input_ids: Any, scores: Any) -> Any:
        draws = [torch.rand(scores.shape[1], generator=stream, device=stream.device) for stream in self.streams]
        noise = -(-torch.stack(draws).clamp(min=1e-20).log()).log() * self.temperatures
        return (scores.unflatten(0, (-1, len(draws))) + noise.to(scores.device)).flatten(0, 1)


class FiniteLogits(LogitsProcessor):
    """The argmax of NaN is a token like any other, and would be graded as a wrong answer."""

    def __init__(self) -> None:
        self.steps: list[Tensor] = []

    def __call__(self, input_ids: Any, scores: Any) -> Any:
        self.steps.append(scores.amax(-1).isfinite())  # [row]; a single -inf is a token ruled out, and sound
        return scores

    def require(self, row: int, steps: int) -> None:
        """A row runs on, on padding, after its end. That part does not count."""
        if not self.finite[:steps, row].all():
            raise NotFiniteError

    @cached_property
    def finite(self) -> Tensor:
        return torch.stack(self.steps).cpu()


class Endings(StoppingCriteria):
    """Ends each row at its own stop strings and length."""

    EVERY = 4
    """Steps between looks for stop strings. What runs past one is cut off afterwards."""

    def __init__(self, rows: Sequence[Prompt], tokenizer: Any, width: int) -> None:
        self.rows, self.tokenizer, self.width = rows, tokenizer, width
        self.ended = [False] * len(rows)
        self.tail = self.EVERY + 4 * max((len(stop) for row in rows for stop in row.stop), default=0)

    def __call__(self, input_ids: Any, scores: Any, **_: Any) -> Any:
        written = input_ids.shape[1] - self.width
        watched = [index for index, row in enumerate(self.rows) if row.stop and not self.ended[index]]
        if watched and written % self.EVERY == 0:
            tails = input_ids[watched, -min(written, self.tail) :].tolist()
            for index, text in zip(watched, self.tokenizer.batch_decode(tails, skip_special_tokens=True), strict=True):
                row = self.rows[index]
                if any(stop in text for stop in row.stop):  # it may stand inside the thinking
                    so_far = input_ids[index, self.width :].tolist()
                    self.ended[index] = not row.completed(self.tokenizer, so_far, ended=False).cut_off
        done = [ended or written >= row.max_new_tokens for ended, row in zip(self.ended, self.rows, strict=True)]
        return torch.tensor(done, device=input_ids.device)


def generate(
    runner: Runner, tokenizer: Any, prompts: Sequence[Prompt], conditions: Sequence[Condition], batch_tokens: int
) -> list[list[Completion]]:
    model, rows = runner.model, [prompt for _ in conditions for prompt in prompts]
    width = max(len(prompt.tokens) for prompt in prompts)
    declared = model.generation_config.eos_token_id
    ends = {*(declared if isinstance(declared, list) else [declared]), tokenizer.eos_token_id} - {None}
    pad = min(ends, default=0)
    ids = torch.tensor([[pad] * (width - len(row.tokens)) + list(row.tokens) for row in rows], device=runner.device)
    real = torch.arange(width) >= torch.tensor([[width - len(row.tokens)] for row in rows])
    chunk = max(8, batch_tokens // len(rows))
    settings = GenerationConfig(
        max_new_tokens=max(prompt.max_new_tokens for prompt in prompts),
        do_sample=False,
        use_cache=True,
        eos_token_id=sorted(ends) or None,
        pad_token_id=pad,
        # Other models may not carry their state from one chunk to the next.
        prefill_chunk_size=chunk if runner.attention_only and chunk < width else None,
    )
    runner.steering.edits = compile_edits(
        [c for c in conditions for _ in prompts], runner.routers.layout, runner.device
    )
    finite = FiniteLogits()
    sampling = [SeededSampling(prompts, runner.device)] if any(prompt.temperature for prompt in prompts) else []
    with (
        patched(model, "generation_config", settings),  # a checkpoint's own penalties and sampling would apply unasked
        runner.routers.backbone.register_forward_hook(lambda *_: runner.steering.prove()),
    ):
        output: Tensor = model.generate(
            input_ids=ids,
            attention_mask=real.long().to(runner.device),
            logits_processor=[finite, *sampling],
            stopping_criteria=[Endings(rows, tokenizer, width)],
        )
    completions = []
    for index, (row, written) in enumerate(zip(rows, output[:, width:].tolist(), strict=True)):
        tokens = written[: row.max_new_tokens]
        end = next((at for at, token in enumerate(tokens) if token in ends), None)
        finite.require(index, len(tokens) if end is None else end + 1)
        completions.append(row.completed(tokenizer, tokens[:end], ended=end is not None))
    return [completions[start : start + len(prompts)] for start in range(0, len(rows), len(prompts))]
