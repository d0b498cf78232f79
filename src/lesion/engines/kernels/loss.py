"""Scale, cap and log-sum-exp a block of logits in one read."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from lesion.engines.kernels.launching import launch


@triton.jit
def _logsumexp(
    logits: tl.tensor,
    output: tl.tensor,
    stride: int,
    width: int,
    scale: float,
    CAP: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, COLUMNS)
    x = tl.load(logits + row * stride + columns, columns < width, 0).to(tl.float32) * scale
    if CAP is not None:
        x = CAP * (2 * tl.sigmoid(2 * x / CAP) - 1)  # tanh
    x = tl.where(columns < width, x, float("-inf"))
    peak = tl.max(x)
    tl.store(output + row, peak + tl.log(tl.sum(tl.exp(x - peak))))


def logsumexp(logits: Tensor, scale: float, cap: float | None) -> Tensor:
    rows, width = logits.shape
    output = logits.new_empty(rows, dtype=torch.float32)
    columns = max(1024, triton.next_power_of_2(width))
    launch(_logsumexp, (rows,), logits, output, logits.stride(0), width, scale, CAP=cap, COLUMNS=columns, num_warps=8)
    return output
