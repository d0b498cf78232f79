"""The top k of many short rows. torch's own is built for a few long ones."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from lesion.engines.kernels.launching import is_compiling_ahead, launch

LOWEST = tl.constexpr(-(2**31))


@triton.jit(do_not_specialize=["count"])
def _top_k(
    scores: tl.tensor, indices: tl.tensor, count: int, SIZE: tl.constexpr, K: tl.constexpr, ROWS: tl.constexpr
) -> None:
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    columns = tl.arange(0, triton.next_power_of_2(SIZE))[None, :]
    x = tl.load(scores + rows[:, None] * SIZE + columns, (rows < count)[:, None] & (columns < SIZE), 0).to(tl.float32)
    # Integers in the order of the floats, with NaN on top as in torch, and room below -inf for columns already taken.
    bits = x.to(tl.int32, bitcast=True)
    keys = tl.where(x != x, 0x7FFFFFFF, tl.where(bits < 0, bits ^ 0x7FFFFFFF, bits))
    keys = tl.where(columns < SIZE, keys, LOWEST)
    for place in range(K):
        best = tl.min(tl.where(keys == tl.max(keys, 1)[:, None], columns, SIZE), 1)  # a tie goes to the first
        tl.store(indices + rows * K + place, best, rows < count)
        keys = tl.where(columns == best[:, None], LOWEST, keys)


def top_indices(scores: Tensor, k: int) -> Tensor:
    """Along the last axis, the largest first."""
    scores, size = scores.contiguous(), scores.shape[-1]
    count, rows = scores.numel() // size, max(1, 1024 // triton.next_power_of_2(size))
    indices = torch.empty(*scores.shape[:-1], k, dtype=torch.long, device=scores.device)
    if is_compiling_ahead():  # nothing will be written, and the router goes on to use them
        indices[:] = torch.arange(k, device=scores.device)
    launch(_top_k, (triton.cdiv(count, rows),), scores, indices, count, SIZE=size, K=k, ROWS=rows)
    return indices
