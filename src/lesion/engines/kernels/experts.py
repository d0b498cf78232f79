"""Gated-SiLU experts as two grouped matrix products over slots sorted by expert.

T tokens, S = T x k slots, E experts, H hidden size, I expert width.
"""

from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor


@dataclass(frozen=True)
class Tiles:
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int


def choose_tiles(slots: int, experts: int, device: torch.device) -> tuple[Tiles, Tiles]:
    if slots < 32 * experts:  # decoding: most of a tall tile would be empty
        return Tiles(32, 64, 128, 4, 3), Tiles(32, 128, 128, 4, 3)
    if device.type != "cuda" or torch.cuda.get_device_capability(device)[0] not in (9, 10):  # less shared memory
        return Tiles(128, 64, 32, 4, 3), Tiles(128, 128, 32, 4, 3)
    return Tiles(128, 128, 64, 8, 4), Tiles(128, 256, 64, 8, 3)


@triton.jit
def _locate(bounds: tl.tensor, E: tl.constexpr, N: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tuple:
    """This program's expert, first and end slot, and first column. Bands of 8 row tiles share weights in cache."""
    across: tl.constexpr = (N + COLUMNS - 1) // COLUMNS
    program = tl.program_id(0)
    tile = program // (8 * across) * 8 + program % 8
    experts = tl.arange(0, triton.next_power_of_2(E))
    starts = tl.load(bounds + experts, experts < E, 0)
    ends = tl.load(bounds + experts + 1, experts < E, 0)
    tiles = tl.cdiv(ends - starts, ROWS)
    tiles_before = tl.cumsum(tiles, 0) - tiles
    ours = (tiles_before <= tile) & (tile < tiles_before + tiles)
    first = tl.sum(tl.where(ours, starts + (tile - tiles_before) * ROWS, 0))
    return tl.sum(tl.where(ours, experts, 0)), first, tl.sum(tl.where(ours, ends, 0)), program // 8 % across * COLUMNS


@triton.jit(do_not_specialize=["active"])
def _gate_and_up(
    hidden: tl.tensor, matrices: tl.tensor_descriptor, order: tl.tensor, bounds: tl.tensor,
    gates: tl.tensor, inner: tl.tensor, active: int,
    E: tl.constexpr, H: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    expert, first, end, column = _locate(bounds, E, WIDTH, ROWS, COLUMNS)
    if first >= end:
        return
    rows = first + tl.arange(0, ROWS)
    slots = tl.load(order + tl.minimum(rows, end - 1))
    depths = tl.arange(0, DEPTH)
    inputs = hidden + (slots // active)[:, None] * H + depths[None, :]
    both = tl.zeros((ROWS, 2 * COLUMNS), tl.float32)  # one wide product runs faster than two narrow ones
    for depth in range(0, H, DEPTH):
        x = tl.load(inputs + depth) if H % DEPTH == 0 else tl.load(inputs + depth, depths[None, :] < H - depth, 0)
        both = tl.dot(x, matrices.load([expert * 2, column, depth]).reshape(2 * COLUMNS, DEPTH).T, both)
    gate, up = both.reshape(ROWS, 2, COLUMNS).permute(0, 2, 1).split()
    result = gate * tl.sigmoid(gate) * up * tl.load(gates + slots).to(tl.float32)[:, None]
    columns = column + tl.arange(0, COLUMNS)
    inside = (rows < end)[:, None] & (columns < WIDTH)[None, :]
    tl.store(inner + rows.to(tl.int64)[:, None] * WIDTH + columns[None, :], result.to(inner.dtype.element_ty), inside)


@triton.jit
def _down(
    inner: tl.tensor_descriptor, matrices: tl.tensor_descriptor, order: tl.tensor, bounds: tl.tensor, output: tl.tensor,
    E: tl.constexpr, H: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    expert, first, end, column = _locate(bounds, E, H, ROWS, COLUMNS)
    if first >= end:
        return
    rows = first + tl.arange(0, ROWS)
    slots = tl.load(order + tl.minimum(rows, end - 1))
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for depth in range(0, WIDTH, DEPTH):
        total = tl.dot(inner.load([first, depth]), matrices.load([expert * H + column, depth]).T, total)
    columns = column + tl.arange(0, COLUMNS)
    inside = (rows < end)[:, None] & (columns < H)[None, :]
    tl.store(output + slots[:, None] * H + columns[None, :], total.to(output.dtype.element_ty), inside)


@triton.jit
def _add_slots(
    slots: tl.tensor, indices: tl.tensor, output: tl.tensor,
    E: tl.constexpr, H: tl.constexpr, ACTIVE: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.zeros((COLUMNS,), tl.float32)
    for slot in tl.static_range(ACTIVE):
        written = tl.load(indices + token * ACTIVE + slot) < E  # a dummy slot's row was never filled
        total += tl.load(slots + (token * ACTIVE + slot) * H + columns, (columns < H) & written, 0).to(tl.float32)
    tl.store(output + token * H + columns, total.to(output.dtype.element_ty), columns < H)


def experts_forward(module: Any, hidden: Tensor, indices: Tensor, weights: Tensor) -> Tensor:
    count, size, width = module.down_proj.shape
    hidden, indices, slots, active = hidden.contiguous(), indices.contiguous(), indices.numel(), indices.shape[1]
    sorted_experts, order = indices.flatten().to(torch.uint8 if count < 255 else torch.int16).sort(stable=True)
    numbers = torch.arange(count + 1, dtype=sorted_experts.dtype, device=hidden.device)
    bounds = torch.searchsorted(sorted_experts, numbers, out_int32=True)  # [E + 1]
    inner, written = hidden.new_empty(slots, width), hidden.new_empty(slots, size)  # [S, I], [S, H]
    up, down = choose_tiles(slots, count, hidden.device)

    def launch(kernel: Any, tiles: Tiles, columns: int, *args: Any) -> None:
        bands = triton.cdiv(slots // tiles.rows + count, 8)  # enough however the slots fall
        shape = (count, size, width, tiles.rows, tiles.columns, tiles.depth)
        kernel[(8 * bands * triton.cdiv(columns, tiles.columns),)](
            *args, *shape, num_warps=tiles.warps, num_stages=tiles.stages
        )

    def blocks(tensor: Tensor, *shape: int) -> TensorDescriptor:
        return TensorDescriptor.from_tensor(tensor.contiguous(), list(shape))

    up_matrices = blocks(module.gate_up_proj.reshape(2 * count, width, size), 2, up.columns, up.depth)
    down_matrices = blocks(module.down_proj.flatten(0, 1), down.columns, down.depth)
    launch(_gate_and_up, up, width, hidden, up_matrices, order, bounds, weights.contiguous(), inner, active)
    launch(_down, down, size, blocks(inner, down.rows, down.depth), down_matrices, order, bounds, written)
    output = torch.empty_like(hidden)
    _add_slots[len(hidden), triton.cdiv(size, 1024)](written, indices, output, count, size, active, 1024)
    return output
