"""Causal attention over packed texts.

A tile of queries may span several short texts, and holds all the heads that share a key head, so no tile is mostly
empty.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from lesion.engines.kernels.launching import is_hopper_class, launch

LOG2_E = tl.constexpr(math.log2(math.e))
MANY_KEYS = 400
MOST_VALUE_CHANNELS = 256
"""In one program. More would not fit its registers."""


def choose_tiles(size: int, typical_keys: float, device: torch.device) -> tuple[int, int, int, int, bool]:
    """Query rows, key rows, warps, stages, and whether keys that every row sees get a loop of their own."""
    if not is_hopper_class(device):
        return 64 if size <= 256 else 32, 32, 4 if size <= 128 else 8, 2 if size <= 256 else 1, False
    if size > 256:
        return 64, 64, 4, 1, False
    if typical_keys < MANY_KEYS:
        return (64, 32, 4, 3, False) if size <= 192 else (64, 64, 4, 1, False)
    return (64, 64, 4, 3 if size == 128 else 2, True) if size <= 192 else (128, 64, 8, 2, True)


@triton.jit
def _load(source: tl.tuple, head: int, first: int, channel: int, KEYS: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    """[KEYS, WIDTH], with zeros past the edges. Before Hopper a descriptor is emulated, and pointers are faster."""
    if len(source) == 1:
        block = source[0].load([head, first, channel]).reshape(KEYS, WIDTH)
    else:
        states, head_stride, token_stride, length, size = source
        tokens, channels = first + tl.arange(0, KEYS)[:, None], channel + tl.arange(0, WIDTH)[None, :]
        places = tl.cast(head, tl.int64) * head_stride + tokens.to(tl.int64) * token_stride + channels
        block = tl.load(states + places, (tokens < length) & (channels < size), 0)
    return block


@triton.jit
def _absorb(
    state: tl.tuple, query: tl.tensor, query_rest: tl.tensor, keys: tl.tuple,
    keys_rest: tl.tuple, values: tl.tuple, head: int, channel: int,
    tokens: tl.tensor, earliest: tl.tensor, start: int, stop: int, scale: float,
    REST: tl.constexpr, CAP: tl.constexpr, KEYS: tl.constexpr, EDGE: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Online softmax, in powers of 2, over keys from `start` to `stop`. Only blocks at an edge need a mask."""
    total, weight, peak = state
    factor = scale * LOG2_E if CAP is None else CAP * LOG2_E
    for block in range(start, stop, KEYS):
        scores = tl.dot(query, _load(keys, head, block, 0, KEYS, query.shape[1]).T)
        if REST > 0:
            rest = _load(keys_rest, head, block, query.shape[1], KEYS, REST)
            scores = tl.dot(query_rest, rest.T, scores)
        if CAP is not None:
            scores = 2 * tl.sigmoid(scores * (2 * scale / CAP)) - 1  # tanh
        if EDGE:
            places = block + tl.arange(0, KEYS)
            visible = (places[None, :] <= tokens[:, None]) & (places[None, :] >= earliest[:, None])
            scores = tl.where(visible, scores, float("-inf"))
        higher = tl.maximum(peak, tl.max(scores, 1) * factor)
        shares, shrink = tl.exp2(scores * factor - higher[:, None]), tl.exp2(peak - higher)
        value = _load(values, head, block, channel, KEYS, total.shape[1])
        total = tl.dot(shares.to(value.dtype), value, total * shrink[:, None])
        weight, peak = weight * shrink + tl.sum(shares, 1), higher
    return total, weight, peak


@triton.jit(do_not_specialize=["length"])
def _attention(
    queries: tl.tensor, key_source: tl.tensor, rest_source: tl.tensor, value_source: tl.tensor,
    sinks: tl.tensor, earliest_keys: tl.tensor, output: tl.tensor, head_stride: int, token_stride: int,
    key_head_stride: int, key_token_stride: int, value_head_stride: int, value_token_stride: int,
    length: int, scale: float,
    KEY_HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr, MAIN: tl.constexpr, REST: tl.constexpr,
    VALUE_SIZE: tl.constexpr, VALUES: tl.constexpr, CAP: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr,
    OPEN_LOOP: tl.constexpr, DESCRIBED: tl.constexpr,
) -> None:  # fmt: skip
    """A head's channels are taken as `MAIN` plus `REST`, both powers of 2."""
    keys = (key_source,) if DESCRIBED else (key_source, key_head_stride, key_token_stride, length, SIZE)
    keys_rest = (rest_source,) if DESCRIBED and REST > 0 else keys
    values = (value_source,) if DESCRIBED else (value_source, value_head_stride, value_token_stride, length, VALUE_SIZE)
    key_head, channel = tl.program_id(1), tl.program_id(2) * VALUES
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    tokens, heads = tl.minimum(rows // GROUP, length - 1), key_head * GROUP + rows % GROUP
    queries += (tokens.to(tl.int64) * token_stride + heads.to(tl.int64) * head_stride)[:, None]
    channels = tl.arange(0, MAIN)[None, :]
    query = tl.load(queries + channels, channels < SIZE, 0)
    query_rest = query
    if REST > 0:
        more = MAIN + tl.arange(0, REST)[None, :]
        query_rest = tl.load(queries + more, more < SIZE, 0)
    earliest = tl.load(earliest_keys + tokens)
    start, stop = tl.min(earliest), tl.max(tokens) + 1
    if sinks is None:
        weight, peak = tl.zeros((ROWS,), tl.float32), tl.full((ROWS,), -1e30, tl.float32)
    else:  # a sink is one more key, whose value is 0
        weight, peak = tl.full((ROWS,), 1, tl.float32), tl.load(sinks + heads).to(tl.float32) * LOG2_E
    state = (tl.zeros((ROWS, VALUES), tl.float32), weight, peak)
    if OPEN_LOOP:
        # Keys between these two are visible to every row of the tile.
        open_from = start + tl.cdiv(tl.max(earliest) - start, KEYS) * KEYS
        open_to = tl.maximum(open_from, start + (tl.min(tokens) + 1 - start) // KEYS * KEYS)
        for part in tl.static_range(2):
            state = _absorb(
                state, query, query_rest, keys, keys_rest, values, key_head, channel, tokens, earliest,
                open_from if part else start, open_to if part else open_from, scale, REST, CAP, KEYS, part == 0,
            )  # fmt: skip
        start = open_to
    state = _absorb(
        state, query, query_rest, keys, keys_rest, values, key_head, channel, tokens, earliest,
        start, stop, scale, REST, CAP, KEYS, True,
    )  # fmt: skip
    result = (state[0] * (1 / state[1])[:, None]).to(output.dtype.element_ty)
    value_channels = channel + tl.arange(0, VALUES)[None, :]
    written = output + (tokens.to(tl.int64) * KEY_HEADS * GROUP + heads)[:, None] * VALUE_SIZE + value_channels
    tl.store(written, result, (rows < length * GROUP)[:, None] & (value_channels < VALUE_SIZE))


def packed_attention(
    query: Tensor, key: Tensor, value: Tensor, earliest: Tensor, typical_keys: float, scale: float,
    sinks: Tensor | None = None, cap: float | None = None,
) -> Tensor:  # fmt: skip
    """[heads, tokens, size] in, [tokens, heads, size] out. `earliest` gives the first key that each token sees."""
    query, key, value = (_aligned(states) for states in (query, key, value))
    (heads, length, size), (key_heads, _, value_size) = query.shape, value.shape
    output = query.new_empty(length, heads, value_size)
    rows, keys, warps, stages, open_loop = choose_tiles(size, typical_keys, query.device)
    main = max(16, 1 << size.bit_length() - 1)
    rest = max(16, triton.next_power_of_2(size - main)) if size > main else 0
    values = min(max(16, triton.next_power_of_2(value_size)), MOST_VALUE_CHANNELS)
    group, described = heads // key_heads, is_hopper_class(query.device)

    def source(states: Tensor, channels: int) -> TensorDescriptor | Tensor:
        return TensorDescriptor.from_tensor(states, [1, keys, channels]) if described else states

    launch(
        _attention, (triton.cdiv(length * group, rows), key_heads, triton.cdiv(value_size, values)),
        query, source(key, main), source(key, rest) if rest else None, source(value, values), sinks, earliest, output,
        *query.stride()[:2], *key.stride()[:2], *value.stride()[:2], length, scale,
        KEY_HEADS=key_heads, GROUP=group, SIZE=size, MAIN=main, REST=rest, VALUE_SIZE=value_size, VALUES=values,
        CAP=cap, ROWS=rows, KEYS=keys, OPEN_LOOP=open_loop, DESCRIBED=described, num_warps=warps, num_stages=stages,
    )  # fmt: skip
    return output


def _aligned(states: Tensor) -> Tensor:
    """Any view can be read in place, if its rows begin at multiples of 16 bytes."""
    starts = (states.storage_offset(), *states.stride()[:2])
    fits = states.stride(2) == 1 and all(start % 8 == 0 for start in starts) and 0 not in states.stride()
    return states if fits else states.clone(memory_format=torch.contiguous_format)
