"""Find the fastest path that gives this model's own answer."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lesion.core.conditions import BASELINE
from lesion.core.errors import LesionError, RunError, first_line
from lesion.core.requests import Floats, Span
from lesion.engines.hf.batch import Batch
from lesion.engines.hf.head import measure_finish
from lesion.engines.hf.runner import Path, Runner, Task

SAMPLE_TEXTS, SAMPLE_TOKENS = 3, 24
TOLERANCE = {torch.float32: 3e-4, torch.float16: 0.05, torch.bfloat16: 0.2}
"""On the median token, since rounding can flip a near-tied routing choice and move a few tokens a lot."""
ATTENTION_TILE = 128


@dataclass(frozen=True)
class Findings:
    path: Path
    finish: Any
    token_noise: float
    notes: list[str]


def self_test(runner: Runner, texts: Sequence[Sequence[int]], fast: bool, streamed: bool) -> Findings:
    spans = [Span(tuple(text[: SAMPLE_TOKENS - index])) for index, text in enumerate(texts[:SAMPLE_TEXTS])]
    notes: list[str] = []
    path = Path(packed=fast, fused=fast, layerwise=True)
    with runner.engaged(Path()):
        probe = Batch(spans, False, runner.device)
        if runner.model._forward_pre_hooks and not streamed:
            runner.stack.whole(probe)  # compressed-tensors unpacks at the first call, and must see the real layers
        try:
            runner.stack.enter(probe)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # a model that wants more than hidden states back fails in its own way
            if streamed:
                raise LesionError(
                    f"This model cannot be streamed layer by layer: its layers share state ({first_line(error)}). "
                    "Give it enough memory to load whole, split it with --device-map, or use the vllm engine."
                ) from error
            path = replace(path, layerwise=False)
    runner.path = path
    everything = range(len(runner.routers.layers))
    noise = 0.0
    for running in _one_of_each_kind(runner) if streamed else [everything]:
        with ExitStack() as stack:
            stack.callback(setattr, runner, "running", everything)
            runner.running = running
            if streamed:
                stack.enter_context(runner.hold(running[0]))
                stack.enter_context(runner.stack.replaced(set(everything) - set(running)))
            path, gap = _settle(runner, path, spans, notes)
            noise = float(np.hypot(noise, gap * (len(everything) / len(running)) ** 0.5))
    if path.fused and runner.fusion.gap:
        notes.append(f"The experts take transformers' own path: {runner.fusion.gap}.")
    return Findings(path, runner.finish, noise, notes)


def _one_of_each_kind(runner: Runner) -> list[Sequence[int]]:
    kinds = getattr(runner.model.config.get_text_config(), "layer_types", None)
    first: dict[Any, int] = {}
    for index, layer in enumerate(runner.routers.layers):
        first.setdefault((kinds and kinds[index], *(type(module) for module in layer.modules())), index)
    return [[index] for index in first.values()]


def _settle(runner: Runner, path: Path, spans: list[Span], notes: list[str]) -> tuple[Path, float]:
    expected = _plain(runner, spans)
    if path.packed and (reason := _why_not_pack(runner, path, spans[0])):
        notes.append(f"Batches are padded, not packed: {reason}.")
        path = replace(path, packed=False)
    for candidate in dict.fromkeys([path, replace(path, packed=False), Path(layerwise=path.layerwise)]):
        runner.path = candidate
        try:
            with runner.engaged(candidate):
                task = Task(Batch(spans, candidate.packed, runner.device), [BASELINE])
                gaps = np.abs(runner.score([task], lambda _: None)[0][0] - expected)
        except Exception as error:  # a kernel may not build for this model or machine
            if not candidate.fused or isinstance(error, LesionError | torch.OutOfMemoryError):
                raise
            notes.append(f"A faster path was dropped: {first_line(error)}")
            continue
        if np.median(gaps) <= TOLERANCE.get(runner.dtype, 1e-3):
            return candidate, float(np.sqrt(np.mean(gaps**2)))
        notes.append(f"A faster path was dropped: it missed the plain forward pass by {np.median(gaps):.2g} nats.")
    raise RunError("Batched scores do not match this model's plain forward pass, so none could be trusted.")


def _plain(runner: Runner, spans: list[Span]) -> Floats:
    """Stock transformers, one text at a time, with all its logits."""
    losses = []
    with runner.engaged(Path()):
        for span in spans:
            ids = torch.tensor([span.tokens], device=runner.device)
            logits = runner.model(input_ids=ids, use_cache=False).logits[0, :-1].float()
            losses.append(F.cross_entropy(logits, ids[0, 1:].to(logits.device), reduction="none").cpu())
        with runner.stack.replaced(range(len(runner.routers.layers)) if runner.path.layerwise else ()):
            runner.finish = measure_finish(runner.model, {"input_ids": ids[:, :2], "use_cache": False})
    if not all(loss.isfinite().all() for loss in losses):
        raise LesionError(f"The model's own forward pass is not finite in {runner.dtype}. Use bfloat16 or float32.")
    return torch.cat(losses).numpy()


def _why_not_pack(runner: Runner, path: Path, span: Span) -> str | None:
    """Fill one text with NaN. If any reaches its neighbour, they mix: no tolerance has to be chosen."""
    poisoned = ATTENTION_TILE if runner.device.type == "cuda" else 4  # a shared tile would multiply NaN by zero
    batch = Batch([Span(span.tokens[:1] * (poisoned + 1)), Span(span.tokens[:2] * 3 + (0,))], True, runner.device)

    def poison(_: Any, __: Any, embedded: Tensor) -> Tensor:
        return embedded.index_fill(1, torch.arange(poisoned, device=embedded.device), torch.nan)

    try:
        with runner.engaged(path), runner.model.get_input_embeddings().register_forward_hook(poison):
            final = runner.stack.whole(batch)[0]
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # a model that edits its mask fails in its own way
        return f"the model's attention is not covered ({first_line(error)})"
    isolated = final[:poisoned].isnan().any(1).all() and final[poisoned:].isfinite().all()
    return None if isolated else "neighbouring texts would mix"
