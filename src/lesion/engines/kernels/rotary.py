"""The rotary embedding in one read and one write."""

import triton
import triton.language as tl
from torch import Tensor

from lesion.engines.kernels.forms import RotaryForm
from lesion.engines.kernels.launching import launch


@triton.jit
def _pairs(rows: tl.tensor, inside: tl.tensor, WIDTH: tl.constexpr, NEIGHBOURS: tl.constexpr) -> tl.tuple:
    HALF: tl.constexpr = triton.next_power_of_2(WIDTH) // 2
    if NEIGHBOURS:
        columns = tl.arange(0, 2 * HALF)[None, :]
        both = tl.load(rows + columns, inside & (columns < WIDTH)).to(tl.float32)
        first, second = tl.split(tl.reshape(both, (rows.shape[0], HALF, 2)))
    else:
        columns = tl.arange(0, HALF)[None, :]
        first = tl.load(rows + columns, inside & (columns < WIDTH // 2)).to(tl.float32)
        second = tl.load(rows + WIDTH // 2 + columns, inside & (columns < WIDTH // 2)).to(tl.float32)
    return first, second


@triton.jit(do_not_specialize=["count", "heads"])
def _rotate(
    states: tl.tensor, tables: tl.tensor, output: tl.tensor, token_stride: int, head_stride: int,
    count: int, heads: int,
    SIZE: tl.constexpr, WIDTH: tl.constexpr, READS: tl.constexpr, WRITES: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    inside, tokens = rows < count, (rows // heads).to(tl.int64)
    states += tokens * token_stride + (rows % heads).to(tl.int64) * head_stride
    output += rows.to(tl.int64) * SIZE
    x, y = _pairs(states, inside, WIDTH, READS)
    x_to_first, x_to_second = _pairs(tables + tokens * 2 * SIZE, inside, WIDTH, WRITES)
    y_to_first, y_to_second = _pairs(tables + tokens * 2 * SIZE + SIZE, inside, WIDTH, WRITES)
    first = (x * x_to_first + y * y_to_first).to(output.dtype.element_ty)
    second = (x * x_to_second + y * y_to_second).to(output.dtype.element_ty)
    if WRITES:
        columns = tl.arange(0, 2 * first.shape[1])[None, :]
        tl.store(output + columns, tl.interleave(first, second), inside & (columns < WIDTH))
    else:
        columns = tl.arange(0, first.shape[1])[None, :]
        tl.store(output + columns, first, inside & (columns < WIDTH // 2))
        tl.store(output + WIDTH // 2 + columns, second, inside & (columns < WIDTH // 2))
    if WIDTH < SIZE:
        rest = WIDTH + tl.arange(0, triton.next_power_of_2(SIZE - WIDTH))[None, :]
        tl.store(output + rest, tl.load(states + rest, inside & (rest < SIZE)), inside & (rest < SIZE))


def rotate(form: RotaryForm, states: Tensor, tables: Tensor) -> Tensor:
    """[tokens, heads, size] and [tokens, 2, size]."""
    states = states if states.stride(2) == 1 else states.contiguous()
    tokens, heads, size = states.shape
    output, rows = states.new_empty(states.shape), max(1, 2048 // triton.next_power_of_2(size))
    launch(
        _rotate, (triton.cdiv(tokens * heads, rows),),
        states, tables, output, states.stride(0), states.stride(1), tokens * heads, heads,
        SIZE=size, WIDTH=form.width, READS=form.reads_neighbours, WRITES=form.writes_neighbours, ROWS=rows,
    )  # fmt: skip
    return output
