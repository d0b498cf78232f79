"""From final hidden states to token NLLs, a block of logits at a time."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lesion.core.errors import LesionError
from lesion.engines.hf.fast import cpu
from lesion.engines.hf.stock import is_hooked, is_stock

BLOCKS = {"cuda": (8192, 16384), "cpu": (2048, 2048)}
"""Rows and columns of logits alive at once."""
ALIGNMENT = 64


@dataclass(frozen=True)
class LogitTransform:
    """What a model does to its output layer's result: `cap * tanh(scale * x / cap)` on the first `width` columns."""

    scale: float = 1.0
    cap: float | None = None
    width: int = 0

    def __call__(self, logits: Tensor) -> Tensor:
        scaled = logits.float() * self.scale
        return scaled if self.cap is None else (scaled / self.cap).tanh() * self.cap


def measure_transform(model: Any, ids: Tensor) -> LogitTransform:
    """Put known numbers in place of the output layer's result, and see what the model returns."""
    ramp = torch.tensor([2.0**-10, 2.0**40, -20.0, 1.0, 7.0, 60.0])

    def plant(_: Any, __: Any, output: Tensor) -> Tensor:
        return ramp.to(output.device)[None, :, None].repeat(1, 1, output.shape[-1])

    with model.get_output_embeddings().register_forward_hook(plant):
        returned = model(input_ids=ids, use_cache=False).logits[0].float().cpu()
    width = int((returned[0] > -1e4).sum())
    scale, top = float(returned[0, 0] / ramp[0]), float(returned[1, 0])
    transform = LogitTransform(scale, top if top < 2.0**20 else None, width)
    if not torch.allclose(returned[:, :width], transform(ramp)[:, None], rtol=1e-4):
        raise LesionError(
            f"{model.config.model_type} is not supported: it changes its logits in a way unknown to lesion."
        )
    return transform


def token_nll(
    head: nn.Module, transform: LogitTransform, hidden: Tensor, targets: Tensor, fused: bool, sliced: bool
) -> Tensor:
    """[N] from [N, H] and [N]. `sliced` is what `can_slice` said of the head before anything was patched."""
    rows, columns = BLOCKS.get(hidden.device.type, BLOCKS["cpu"])
    if not sliced:
        rows = max(1, rows * columns // transform.width)
    elif hidden.is_cuda and not fused:
        rows //= 4  # without the kernel, each block is copied in fp32
    results = []
    for states, wanted in zip(hidden.split(rows), targets.to(hidden.device).split(rows), strict=True):
        totals, picked = [], torch.zeros(len(states), dtype=states.dtype, device=states.device)
        for start, project in _blocks(head, transform.width, columns) if sliced else [(0, head)]:
            logits = project(states)[:, : transform.width].to(states.device)
            inside = (wanted - start).clamp(0, logits.shape[1] - 1)
            picked = torch.where(wanted >= start, logits.gather(1, inside[:, None])[:, 0], picked)
            totals.append(_logsumexp(logits, transform, fused))
            del logits
        results.append(torch.stack(totals).logsumexp(0) - transform(picked))
    return torch.cat(results)


def can_slice(head: nn.Module) -> bool:
    return type(head) is nn.Linear and is_stock(head) and not is_hooked(head)


def _blocks(head: Any, width: int, columns: int) -> Iterator[tuple[int, Callable[[Tensor], Tensor]]]:
    # An odd vocabulary sends a whole product to a slow unaligned kernel, so the odd end goes alone.
    edges = sorted({*range(0, width, columns), width - width % ALIGNMENT, width})
    for start, end in zip(edges, edges[1:], strict=False):
        bias = None if head.bias is None else head.bias[start:end]
        yield start, partial(cpu.linear, weight=head.weight[start:end], bias=bias)


def _logsumexp(logits: Tensor, transform: LogitTransform, fused: bool) -> Tensor:
    if logits.is_cpu:
        return torch.cat([cpu.logsumexp(transform(rows)) for rows in logits.split(cpu.CACHED_ROWS)])
    if not (fused and logits.is_cuda):
        return transform(logits).logsumexp(-1)
    from lesion.engines.kernels.loss import logsumexp

    return logsumexp(logits, transform.scale, transform.cap)
