"""The rotary embedding in one read and one write."""

import torch
import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def _pairs(rows: tl.tensor, inside: tl.tensor, SIZE: tl.constexpr, INTERLEAVED: tl.constexpr) -> tl.tuple:
    HALF: tl.constexpr = triton.next_power_of_2(SIZE) // 2
    if INTERLEAVED:
        columns = tl.arange(0, 2 * HALF)[None, :]
        both = tl.load(rows + columns, inside & (columns < SIZE)).to(tl.float32)
        first, second = tl.split(tl.reshape(both, (rows.shape[0], HALF, 2)))
    else:
        columns = tl.arange(0, HALF)[None, :]
        first = tl.load(rows + columns, inside & (columns < SIZE // 2)).to(tl.float32)
        second = tl.load(rows + SIZE // 2 + columns, inside & (columns < SIZE // 2)).to(tl.float32)
    return first, second


@triton.jit(do_not_specialize=["count"])
def _rotate(
    states: tl.tensor, cos: tl.tensor, sin: tl.tensor, output: tl.tensor, count: int,
    HEADS: tl.constexpr, SIZE: tl.constexpr, INTERLEAVED: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    inside = rows < count
    x, y = _pairs(states + rows * SIZE, inside, SIZE, INTERLEAVED)
    cos_x, cos_y = _pairs(cos + rows // HEADS * SIZE, inside, SIZE, INTERLEAVED)
    sin_x, sin_y = _pairs(sin + rows // HEADS * SIZE, inside, SIZE, INTERLEAVED)
    first, second = (
        (x * cos_x - y * sin_x).to(output.dtype.element_ty),
        (y * cos_y + x * sin_y).to(output.dtype.element_ty),
    )
    if INTERLEAVED:
        columns = tl.arange(0, 2 * first.shape[1])[None, :]
        tl.store(output + rows * SIZE + columns, tl.interleave(first, second), inside & (columns < SIZE))
    else:
        columns = tl.arange(0, first.shape[1])[None, :]
        tl.store(output + rows * SIZE + columns, first, inside & (columns < SIZE // 2))
        tl.store(output + rows * SIZE + SIZE // 2 + columns, second, inside & (columns < SIZE // 2))


def rotate(states: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """`states` is [batch, heads, tokens, size]; `cos` and `sin` are [batch, tokens, size]."""
    by_token = states.transpose(1, 2).contiguous()
    heads, size = by_token.shape[2:]
    count, output = by_token.numel() // size, torch.empty_like(by_token)
    _rotate[(triton.cdiv(count, 32),)](
        by_token, cos.contiguous(), sin.contiguous(), output, count, heads, size, interleaved, 32
    )
    return output.transpose(1, 2)
