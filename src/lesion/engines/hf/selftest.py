"""Find the fastest way to run a model that gives its own answer. Each candidate is tried on a runner of its own."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lesion.core.conditions import BASELINE, Condition, Operator
from lesion.core.errors import LesionError, RunError, first_line
from lesion.core.requests import Floats, Span
from lesion.engines.hf.batch import Batch
from lesion.engines.hf.head import LogitTransform, measure_transform
from lesion.engines.hf.plan import ExecutionMode, Plan
from lesion.engines.hf.runner import Hold, Runner, Task
from lesion.engines.kernels.launching import compiling_ahead
from lesion.routing.edits import compile_edits
from lesion.routing.sites import Routers

SAMPLE_TEXTS, SAMPLE_TOKENS = 3, 24
TOLERANCE = {torch.float32: 3e-4, torch.float16: 0.05, torch.bfloat16: 0.2}
"""On the median token, since rounding can flip a near-tied routing choice and move a few tokens a lot."""
MOST_AMPLIFIED, LAYER_TOLERANCE = 4, 0.05
"""Some deep models amplify rounding past the tolerance. Up to so many times, each layer is judged alone instead."""
ATTENTION_TILE = 128


def choose_plan(model: Any, routers: Routers, hold: Hold | None, texts: Sequence[Sequence[int]], fast: bool) -> Plan:
    """`hold` is given for a streamed model, of which one layer of each kind is tried."""
    spans = [Span(tuple(text[: SAMPLE_TOKENS - index])) for index, text in enumerate(texts[:SAMPLE_TEXTS])]
    stock = Runner(model, routers, Plan(ExecutionMode(), LogitTransform()), hold)
    layerwise = _runs_layerwise(stock, spans, streamed=hold is not None)
    with stock.engaged(), stock.stack.replaced(stock.running if layerwise else ()):
        transform = measure_transform(model, torch.tensor([spans[0].tokens[:2]], device=stock.device))
    replayed = fast and layerwise and stock.device.type == "cuda"
    plan = Plan(ExecutionMode(packed=fast, fused=fast, layerwise=layerwise, replayed=replayed), transform)
    for running in _one_of_each_kind(stock) if hold else [stock.running]:
        with _only(stock, running):
            plan = _settle(stock, running, plan, spans)
    return plan


def _runs_layerwise(stock: Runner, spans: list[Span], streamed: bool) -> bool:
    with stock.engaged():
        probe = Batch(spans, False, stock.device)
        if stock.model._forward_pre_hooks and not streamed:
            stock.stack.whole(probe)  # compressed-tensors unpacks at the first call, and must see the real layers
        try:
            stock.stack.enter(probe)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # a model that wants more than hidden states back fails in its own way
            if streamed:
                raise LesionError(
                    f"This model cannot be streamed layer by layer: its layers share state ({first_line(error)}). "
                    "Give it enough memory to load whole, split it with --device-map, or use the vllm engine."
                ) from error
            return False
    return True


def _one_of_each_kind(stock: Runner) -> list[Sequence[int]]:
    first: dict[Any, int] = {}
    for index, kind in enumerate(stock.stack.kinds):
        first.setdefault(kind, index)
    return [[index] for index in first.values()]


@contextmanager
def _only(stock: Runner, running: Sequence[int]) -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(stock.hold(running[0]))
        stack.enter_context(stock.stack.replaced(set(stock.running) - set(running)))
        yield


def _settle(stock: Runner, running: Sequence[int], plan: Plan, spans: list[Span]) -> Plan:
    """The plan, less whatever these layers do not allow."""
    mode, notes = plan.mode, list(plan.notes)

    def trial(candidate: ExecutionMode) -> Runner:
        return Runner(stock.model, stock.routers, replace(plan, mode=candidate), stock.hold, running)

    with _compiling(trial(mode), spans):
        expected = _plain_nll(stock, spans)
    if mode.packed and (reason := _why_not_pack(trial(mode), spans[0])):
        notes.append(f"Batches are padded, not packed: {reason}.")
        mode = replace(mode, packed=False)
    for candidate in dict.fromkeys([mode, replace(mode, packed=False), ExecutionMode(layerwise=mode.layerwise)]):
        try:
            gaps = np.abs(_batched_nll(trial(candidate), spans) - expected)
        except Exception as error:  # a kernel may not build for this model or machine
            if not candidate.fused or isinstance(error, LesionError | torch.OutOfMemoryError):
                raise
            notes.append(f"A faster path was dropped: {first_line(error)}")
            continue
        excess = np.median(gaps) / TOLERANCE.get(stock.dtype, 1e-3)
        may_be_rounding = excess <= MOST_AMPLIFIED and stock.dtype.itemsize == 2 and candidate.layerwise
        if excess <= 1 or (may_be_rounding and _each_layer_agrees(stock, trial(candidate), spans)):
            candidate = replace(candidate, replayed=candidate.replayed and _replays_exactly(trial(candidate), spans))
            variance = plan.token_noise**2 + np.mean(gaps**2) * len(stock.running) / len(running)
            return Plan(candidate, plan.transform, float(np.sqrt(variance)), tuple(notes))
        notes.append(f"A faster path was dropped: it missed the plain forward pass by {np.median(gaps):.2g} nats.")
    raise RunError("Batched scores do not match this model's plain forward pass, so none could be trusted.")


def _each_layer_agrees(stock: Runner, runner: Runner, spans: list[Span]) -> bool:
    """Given the same input, within a small part of what the layer adds, beside the rounding of its output."""
    plain, ours = (Batch(spans, packed, stock.device) for packed in (False, runner.mode.packed))
    with stock.engaged():
        first, calls = stock.stack.enter(plain)
        states = [first]
        for layer in runner.running:
            states.append(stock.stack.step(layer, states[-1].clone(), calls))
    tokens = [each.flatten(0, 1)[plain.real] for each in states]
    with runner.engaged():
        hidden, calls = runner.stack.enter(ours)
        for layer, before, after in zip(runner.running, tokens, tokens[1:], strict=False):
            given = hidden.flatten(0, 1).clone()
            given[ours.real] = before
            found = runner.stack.step(layer, given.view_as(hidden), calls).flatten(0, 1)[ours.real]
            error, added, size = torch.stack([found - after, after - before, after]).flatten(2).float().norm(dim=2)
            if not (error / (LAYER_TOLERANCE * added + torch.finfo(stock.dtype).eps * size)).median() <= 1:
                return False
    return True


@contextmanager
def _compiling(runner: Runner, spans: list[Span]) -> Iterator[None]:
    """Compile the kernels side by side meanwhile. A forward pass in which they write nothing shows which they are."""
    if not runner.mode.fused or runner.device.type != "cuda":
        yield
        return
    with compiling_ahead(runner.device):
        with suppress(Exception):  # whatever fails here fails again in the trials, which say why
            _batched_nll(runner, spans)
        yield


def _replays_exactly(runner: Runner, spans: list[Span]) -> bool:
    """A layer can be recorded only if it never waits for the device."""
    layout, batch = runner.routers.layout, Batch(spans, runner.mode.packed, runner.device)
    operator: Operator = "zero" if layout.mask_fault([0]) else "mask"
    conditions = [Condition(str(e), dict.fromkeys(layout.layers, [e]), operator) for e in range(4)]
    try:
        with runner.engaged():
            hidden, calls = runner.stack.enter(batch)
            runner.steering.edits = compile_edits(conditions[:1], layout, runner.device)
            for layer in runner.running:
                runner.stack.step(layer, hidden.clone(), calls)
                with _never_waiting():
                    hidden = runner.stack.step(layer, hidden, calls)
            together = runner.score([Task(batch, conditions[: layout.experts])], lambda _: None)[0]
            alone = runner.score([Task(batch, [conditions[len(together) - 1]])], lambda _: None)[0]
    except torch.OutOfMemoryError:
        raise
    except RuntimeError:
        return False
    return bool((together[-1] == alone[0]).all())


@contextmanager
def _never_waiting() -> Iterator[None]:
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # that the mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)


def _plain_nll(stock: Runner, spans: list[Span]) -> Floats:
    """Stock transformers, one text at a time, with all its logits."""
    losses = []
    with stock.engaged():
        for span in spans:
            ids = torch.tensor([span.tokens], device=stock.device)
            logits = stock.model(input_ids=ids, use_cache=False).logits[0, :-1].float()
            losses.append(F.cross_entropy(logits, ids[0, 1:].to(logits.device), reduction="none").cpu())
    if not all(loss.isfinite().all() for loss in losses):
        raise LesionError(f"The model's own forward pass is not finite in {stock.dtype}. Use bfloat16 or float32.")
    return torch.cat(losses).numpy()


def _batched_nll(runner: Runner, spans: list[Span]) -> Floats:
    with runner.engaged():
        task = Task(Batch(spans, runner.mode.packed, runner.device), [BASELINE])
        return runner.score([task], lambda _: None)[0][0]


def _why_not_pack(runner: Runner, span: Span) -> str | None:
    """Fill one text with NaN. If any reaches its neighbour, they mix: no tolerance has to be chosen."""
    poisoned = ATTENTION_TILE if runner.device.type == "cuda" else 4  # a shared tile would multiply NaN by zero
    batch = Batch([Span(span.tokens[:1] * (poisoned + 1)), Span(span.tokens[:2] * 3 + (0,))], True, runner.device)

    def poison(_: Any, __: Any, embedded: Tensor) -> Tensor:
        return embedded.index_fill(1, torch.arange(poisoned, device=embedded.device), torch.nan)

    try:
        with runner.engaged(), runner.model.get_input_embeddings().register_forward_hook(poison):
            final = runner.stack.whole(batch)[0]
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # a model that edits its mask fails in its own way
        return f"the model's attention is not covered ({first_line(error)})"
    isolated = final[:poisoned].isnan().any(1).all() and final[poisoned:].isfinite().all()
    return None if isolated else "neighbouring texts would mix"
