"""Experts as two grouped matrix products over slots sorted by expert.

T tokens, S = T x k slots, E experts, H hidden size, I expert width.
"""

from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from lesion.engines.kernels.activation import curved
from lesion.engines.kernels.forms import ExpertsForm
from lesion.engines.kernels.launching import is_hopper_class, launch

BAND = tl.constexpr(8)
"""Row tiles that run together, and so share an expert's weights in cache."""


@dataclass(frozen=True)
class Tiles:
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int


def choose_tiles(device: torch.device) -> Tiles:
    """Few slots need no smaller tiles: reading the weights then sets the pace."""
    return Tiles(128, 256, 64, 8, 3) if is_hopper_class(device) else Tiles(128, 128, 32, 4, 3)


@triton.jit
def _plan_tiles(bounds: tl.tensor, table: tl.tensor, E: tl.constexpr, ROWS: tl.constexpr) -> None:
    """Each row tile's expert, first and end slot, and the number of tiles in use. A spare tile has no slots."""
    tile = tl.program_id(0)
    experts = tl.arange(0, triton.next_power_of_2(E))
    starts = tl.load(bounds + experts, experts < E, 0)
    ends = tl.load(bounds + experts + 1, experts < E, 0)
    tiles = tl.cdiv(ends - starts, ROWS)
    tiles_before = tl.cumsum(tiles, 0) - tiles
    ours = (tiles_before <= tile) & (tile < tiles_before + tiles)
    tl.store(table + 4 * tile, tl.sum(tl.where(ours, experts, 0)))
    tl.store(table + 4 * tile + 1, tl.sum(tl.where(ours, starts + (tile - tiles_before) * ROWS, 0)))
    tl.store(table + 4 * tile + 2, tl.sum(tl.where(ours, ends, 0)))
    tl.store(table + 4 * tile + 3, tl.sum(tiles))


@triton.jit
def _locate(table: tl.tensor, work: int, tiles: int, ACROSS: tl.constexpr) -> tl.tuple:
    """The expert, first and end slot, and column tile of one piece of work."""
    work = tl.cast(work, tl.int32)
    band, within = work // (BAND * ACROSS) * BAND, work % (BAND * ACROSS)
    height = tl.minimum(tiles - band, BAND)
    entry = table + 4 * (band + within % height)
    return tl.load(entry), tl.load(entry + 1), tl.load(entry + 2), within // height


@triton.jit(do_not_specialize=["active"])
def _up(
    hidden: tl.tensor, matrices: tl.tensor_descriptor, biases: tl.tensor, order: tl.tensor, table: tl.tensor,
    gates: tl.tensor, inner: tl.tensor, active: int,
    H: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
    PARTS: tl.constexpr, HALVES: tl.constexpr, TRANSPOSED: tl.constexpr, CURVE: tl.constexpr, SLOPE: tl.constexpr,
    LIMIT: tl.constexpr, LIMITS_CURVE: tl.constexpr, SHIFT: tl.constexpr,
) -> None:  # fmt: skip
    """`PARTS` is 2 with a gate. Gates and values go through one product, which runs faster than two narrow ones."""
    OUT: tl.constexpr = COLUMNS // PARTS
    ACROSS: tl.constexpr = (WIDTH + OUT - 1) // OUT
    tiles, depths = tl.load(table + 3), tl.arange(0, DEPTH)
    for work in tl.range(tl.program_id(0), tiles * ACROSS, tl.num_programs(0), flatten=True):
        expert, first, end, across = _locate(table, work, tiles, ACROSS)
        rows = first + tl.arange(0, ROWS)
        slots = tl.load(order + tl.minimum(rows, end - 1))
        inputs = hidden + (slots.to(tl.int32) // active).to(tl.int64)[:, None] * H + depths[None, :]
        both = tl.zeros((ROWS, COLUMNS), tl.float32)
        for depth in range(0, H, DEPTH):
            x = tl.load(inputs + depth) if H % DEPTH == 0 else tl.load(inputs + depth, depths[None, :] < H - depth, 0)
            if HALVES and TRANSPOSED:
                block = matrices.load([expert, depth, 0, across * OUT]).reshape(DEPTH, COLUMNS)
            elif HALVES:
                block = matrices.load([expert * 2, across * OUT, depth]).reshape(COLUMNS, DEPTH).T
            elif TRANSPOSED:
                block = matrices.load([expert, depth, across * COLUMNS]).reshape(DEPTH, COLUMNS)
            else:
                block = matrices.load([expert, across * COLUMNS, depth]).reshape(COLUMNS, DEPTH).T
            both = tl.dot(x, block, both)
        if biases is not None:
            places = tl.arange(0, COLUMNS)
            places = places // OUT * WIDTH + across * OUT + places % OUT if HALVES else across * COLUMNS + places
            both += tl.load(biases + expert * PARTS * WIDTH + places, places < PARTS * WIDTH, 0).to(tl.float32)[None, :]
        if HALVES:
            gate, value = both.reshape(ROWS, 2, OUT).permute(0, 2, 1).split()
        elif PARTS == 2:
            gate, value = both.reshape(ROWS, OUT, 2).split()
        else:
            gate = both
        if LIMIT is not None and not LIMITS_CURVE:
            gate = tl.where(gate > LIMIT, LIMIT, gate)  # unlike `minimum`, this keeps a NaN
        result = curved(gate, CURVE, SLOPE)
        if LIMIT is not None and LIMITS_CURVE:
            result = tl.where(result > LIMIT, LIMIT, result)
        if PARTS == 2:
            if LIMIT is not None:
                value = tl.clamp(value, -LIMIT, LIMIT, tl.PropagateNan.ALL)
            result *= value + SHIFT
        result *= tl.load(gates + slots).to(tl.float32)[:, None]
        columns = across * OUT + tl.arange(0, OUT)
        inside = (rows < end)[:, None] & (columns < WIDTH)[None, :]
        written = inner + rows.to(tl.int64)[:, None] * WIDTH + columns[None, :]
        tl.store(written, result.to(inner.dtype.element_ty), inside)


@triton.jit
def _down(
    inner: tl.tensor_descriptor, matrices: tl.tensor_descriptor, biases: tl.tensor, order: tl.tensor, table: tl.tensor,
    gates: tl.tensor, output: tl.tensor,
    H: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
    TRANSPOSED: tl.constexpr,
) -> None:  # fmt: skip
    ACROSS: tl.constexpr = (H + COLUMNS - 1) // COLUMNS
    tiles = tl.load(table + 3)
    for work in tl.range(tl.program_id(0), tiles * ACROSS, tl.num_programs(0), flatten=True):
        expert, first, end, across = _locate(table, work, tiles, ACROSS)
        total = tl.zeros((ROWS, COLUMNS), tl.float32)
        for depth in range(0, WIDTH, DEPTH):
            if TRANSPOSED:
                block = matrices.load([expert, depth, across * COLUMNS]).reshape(DEPTH, COLUMNS)
            else:
                block = matrices.load([expert, across * COLUMNS, depth]).reshape(COLUMNS, DEPTH).T
            total = tl.dot(inner.load([first, depth]), block, total)
        # Half a tile at a time, or the addresses would not fit in registers beside the sums.
        halves = total.reshape(ROWS, 2, COLUMNS // 2).permute(0, 2, 1).split()
        rows = first + tl.arange(0, ROWS)
        slots = tl.load(order + tl.minimum(rows, end - 1))
        for half in tl.static_range(2):
            part, columns = halves[half], (2 * across + half) * (COLUMNS // 2) + tl.arange(0, COLUMNS // 2)
            if biases is not None:
                bias = tl.load(biases + expert * H + columns, columns < H, 0).to(tl.float32)
                part += tl.load(gates + slots).to(tl.float32)[:, None] * bias[None, :]
            inside = (rows < end)[:, None] & (columns < H)[None, :]
            tl.store(output + slots[:, None] * H + columns[None, :], part.to(output.dtype.element_ty), inside)


@triton.jit
def _add_slots(
    slots: tl.tensor, indices: tl.tensor, output: tl.tensor,
    E: tl.constexpr, H: tl.constexpr, ACTIVE: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.zeros((COLUMNS,), tl.float32)
    for slot in tl.static_range(ACTIVE):
        row = tl.load(slots + (token * ACTIVE + slot) * H + columns, columns < H, 0).to(tl.float32)
        total += tl.where(tl.load(indices + token * ACTIVE + slot) < E, row, 0)  # a dummy slot's row was never filled
    tl.store(output + token * H + columns, total.to(output.dtype.element_ty), columns < H)


def experts_forward(module: Any, form: ExpertsForm, hidden: Tensor, indices: Tensor, weights: Tensor) -> Tensor:
    count, (slots, size), active = len(module.down_proj), (indices.numel(), hidden.shape[1]), indices.shape[1]
    width, device = module.down_proj.shape[1 if form.transposed else 2], hidden.device
    hidden, indices, weights = hidden.contiguous(), indices.contiguous(), weights.contiguous()
    sorted_experts, order = indices.flatten().to(torch.uint8 if count < 255 else torch.int16).sort(stable=True)
    numbers = torch.arange(count + 1, dtype=sorted_experts.dtype, device=device)
    bounds = torch.searchsorted(sorted_experts, numbers, out_int32=True)  # [E + 1]
    tiles = choose_tiles(device)
    most = slots // tiles.rows + count  # enough row tiles however the slots fall
    table = bounds.new_empty(most, 4)
    launch(_plan_tiles, (most,), bounds, table, E=count, ROWS=tiles.rows, num_warps=1)

    # A program stays on its multiprocessor, and loads a tile while it writes the last. Smaller tiles fit two at once.
    programs = torch.cuda.get_device_properties(device).multi_processor_count if hidden.is_cuda else 2
    if not is_hopper_class(device):
        programs *= 2

    def product(kernel: Any, *args: Any, **constants: Any) -> None:
        launch(
            kernel, (programs,), *args, H=size, WIDTH=width, ROWS=tiles.rows, COLUMNS=tiles.columns, DEPTH=tiles.depth,
            TRANSPOSED=form.transposed, num_warps=tiles.warps, num_stages=tiles.stages,
            **constants,
        )  # fmt: skip

    inner, written = hidden.new_empty(slots, width), hidden.new_empty(slots, size)  # [S, I], [S, H]
    up_bias = getattr(module, f"{form.up_name}_bias") if form.biased else None
    down_bias = module.down_proj_bias if form.biased else None
    activation, parts, halves = form.activation, 2 if form.gated else 1, form.gated and not form.interleaved
    product(
        _up, hidden, _blocks(getattr(module, form.up_name), tiles, form.transposed, halves), up_bias, order, table,
        weights, inner, active, PARTS=parts, HALVES=halves, CURVE=activation.curve, SLOPE=activation.slope,
        LIMIT=activation.limit, LIMITS_CURVE=activation.limits_curve, SHIFT=activation.shift,
    )  # fmt: skip
    product(
        _down, TensorDescriptor.from_tensor(inner, [tiles.rows, tiles.depth]),
        _blocks(module.down_proj, tiles, form.transposed), down_bias, order, table, weights, written,
    )  # fmt: skip
    output = torch.empty_like(hidden)
    grid = (len(hidden), triton.cdiv(size, 1024))
    launch(_add_slots, grid, written, indices, output, E=count, H=size, ACTIVE=active, COLUMNS=1024)
    return output


def _blocks(matrices: Tensor, tiles: Tiles, transposed: bool, halves: bool = False) -> TensorDescriptor:
    """With `halves`, a block holds some gate columns and the value columns that go with them."""
    matrices, columns, depth = matrices.contiguous(), tiles.columns, tiles.depth
    if not halves:
        return TensorDescriptor.from_tensor(matrices, [1, depth, columns] if transposed else [1, columns, depth])
    if transposed:
        return TensorDescriptor.from_tensor(matrices.unflatten(2, (2, -1)), [1, depth, 2, columns // 2])
    return TensorDescriptor.from_tensor(
        matrices.view(2 * len(matrices), -1, matrices.shape[2]), [2, columns // 2, depth]
    )
