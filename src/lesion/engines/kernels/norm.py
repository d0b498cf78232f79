"""RMS norm and bias-free layer norm in one read and one write."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor


@triton.jit(do_not_specialize=["count"])
def _norm(
    inputs: tl.tensor, weight: tl.tensor, output: tl.tensor, count: int, eps: float,
    CENTRED: tl.constexpr, OFFSET: tl.constexpr, SIZE: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.arange(0, triton.next_power_of_2(SIZE))[None, :]
    inside = (rows < count) & (columns < SIZE)
    x = tl.load(inputs + rows * SIZE + columns, inside, 0).to(tl.float32)
    if CENTRED:
        x = tl.where(inside, x - tl.sum(x, 1)[:, None] / SIZE, 0)
    x *= tl.rsqrt(tl.sum(x * x, 1) / SIZE + eps)[:, None]
    x *= tl.load(weight + columns, columns < SIZE, 0).to(tl.float32) + OFFSET
    tl.store(output + rows * SIZE + columns, x.to(output.dtype.element_ty), inside)


def norm_forward(module: Any, eps: float, centred: bool, offset: float, hidden: Tensor) -> Tensor:
    if hidden.dtype != module.weight.dtype:  # which type comes out of a mixed product is the model's to say
        return type(module).forward(module, hidden)
    hidden, size = hidden.contiguous(), hidden.shape[-1]
    count, rows = hidden.numel() // size, max(1, 4096 // triton.next_power_of_2(size))
    output = torch.empty_like(hidden)
    _norm[(triton.cdiv(count, rows),)](
        hidden, module.weight, output, count, eps, centred, offset, size, rows, num_warps=8
    )
    return output
