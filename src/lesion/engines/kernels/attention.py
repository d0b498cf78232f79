"""Causal attention over packed texts.

A tile of queries may span several short texts, and holds all the heads that share a key head, so no tile is mostly
empty.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor


def choose_tiles(size: int, device: torch.device) -> tuple[int, int, int, int]:
    """Query rows, key rows, warps and stages."""
    if size > 128 or device.type != "cuda" or torch.cuda.get_device_capability(device)[0] not in (9, 10):
        return 64, 32, 4, 2
    return 64, 64 if size <= 64 else 32, 4, 3


@triton.jit
def _absorb(
    state: tl.tuple, query: tl.tensor, keys: tl.tensor, values: tl.tensor, key_stride: int, value_stride: int,
    tokens: tl.tensor, earliest: tl.tensor, start: int, stop: int, last: int, scale: float,
    SIZE: tl.constexpr, VALUE_SIZE: tl.constexpr, KEYS: tl.constexpr, EDGE: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Online softmax over keys from `start` to `stop`. Only blocks at an edge need a mask."""
    total, weight, peak = state
    channels, value_channels = tl.arange(0, query.shape[1]), tl.arange(0, total.shape[1])
    for block in range(start, stop, KEYS):
        places = block + tl.arange(0, KEYS)
        rows = (tl.minimum(places, last) if EDGE else places).to(tl.int64)[:, None]
        key = tl.load(keys + rows * key_stride + channels[None, :], channels[None, :] < SIZE, 0)
        scores = tl.dot(query, key.T)
        if EDGE:
            visible = (places[None, :] <= tokens[:, None]) & (places[None, :] >= earliest[:, None])
            scores = tl.where(visible, scores, float("-inf"))
        higher = tl.maximum(peak, tl.max(scores, 1) * scale)
        shares, shrink = tl.exp2(scores * scale - higher[:, None]), tl.exp2(peak - higher)
        value = tl.load(values + rows * value_stride + value_channels[None, :], value_channels[None, :] < VALUE_SIZE, 0)
        total = tl.dot(shares.to(value.dtype), value, total * shrink[:, None])
        weight, peak = weight * shrink + tl.sum(shares, 1), higher
    return total, weight, peak


@triton.jit(do_not_specialize=["length", "window"])
def _attention(
    queries: tl.tensor, keys: tl.tensor, values: tl.tensor, first: tl.tensor, output: tl.tensor,
    length: int, window: int, scale: float,
    KEY_HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr, VALUE_SIZE: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    key_head = tl.program_id(1)
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    tokens = tl.minimum(rows // GROUP, length - 1)
    heads = (tokens.to(tl.int64) * KEY_HEADS + key_head) * GROUP + rows % GROUP
    channels = tl.arange(0, max(16, triton.next_power_of_2(SIZE)))
    value_channels = tl.arange(0, max(16, triton.next_power_of_2(VALUE_SIZE)))
    query = tl.load(queries + heads[:, None] * SIZE + channels[None, :], channels[None, :] < SIZE, 0)
    earliest = tl.maximum(tl.load(first + tokens), tokens - window + 1)
    start, last = tl.min(earliest), tl.max(tokens)
    # Keys between these two are visible to every row of the tile.
    open_from = start + tl.cdiv(tl.max(earliest) - start, KEYS) * KEYS
    open_to = tl.maximum(open_from, start + (tl.min(tokens) + 1 - start) // KEYS * KEYS)
    state = (
        tl.zeros((ROWS, value_channels.shape[0]), tl.float32),
        tl.zeros((ROWS,), tl.float32),
        tl.full((ROWS,), -1e30, tl.float32),
    )
    keys, values = keys + key_head * SIZE, values + key_head * VALUE_SIZE
    for part in tl.static_range(3):
        lower = start if part == 0 else (open_from if part == 1 else open_to)
        upper = open_from if part == 0 else (open_to if part == 1 else last + 1)
        state = _absorb(
            state, query, keys, values, KEY_HEADS * SIZE, KEY_HEADS * VALUE_SIZE, tokens, earliest,
            lower, upper, last, scale, SIZE, VALUE_SIZE, KEYS, part != 1,
        )  # fmt: skip
    result = (state[0] / state[1][:, None]).to(output.dtype.element_ty)
    inside = (rows < length * GROUP)[:, None] & (value_channels < VALUE_SIZE)[None, :]
    tl.store(output + heads[:, None] * VALUE_SIZE + value_channels[None, :], result, inside)


def packed_attention(
    query: Tensor, key: Tensor, value: Tensor, first: Tensor, window: int | None, scale: float
) -> Tensor:
    """[heads, tokens, size] in, [tokens, heads, size] out. `first` gives where each token's text begins."""
    query, key, value = (states.transpose(0, 1).contiguous() for states in (query, key, value))
    (length, heads, size), (_, key_heads, value_size) = query.shape, value.shape
    output = query.new_empty(length, heads, value_size)
    rows, keys, warps, stages = choose_tiles(size, query.device)
    group = heads // key_heads
    _attention[triton.cdiv(length * group, rows), key_heads](
        query, key, value, first, output, length, window or length, scale * math.log2(math.e),
        key_heads, group, size, value_size, rows, keys, num_warps=warps, num_stages=stages,
    )  # fmt: skip
    return output
