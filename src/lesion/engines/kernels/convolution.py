"""The short causal convolution of linear-attention and state-space layers, over packed texts."""

import triton
import triton.language as tl
from torch import Tensor

from lesion.engines.kernels.launching import launch

ROWS, COLUMNS = 16, 256


@triton.jit(do_not_specialize=["length"])
def _convolve(
    inputs: tl.tensor, weight: tl.tensor, bias: tl.tensor, first: tl.tensor, output: tl.tensor,
    stride: int, length: int,
    CHANNELS: tl.constexpr, TAPS: tl.constexpr, SILU: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    tokens = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    channels = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = (tokens < length) & (channels < CHANNELS)
    begins = tl.load(first + tokens, tokens < length, 0)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for tap in tl.static_range(TAPS):
        sources = tokens - (TAPS - 1 - tap)
        x = tl.load(inputs + sources.to(tl.int64) * stride + channels, inside & (sources >= begins), 0)
        total += x.to(tl.float32) * tl.load(weight + tap * CHANNELS + channels, channels < CHANNELS, 0).to(tl.float32)
    if bias is not None:
        total += tl.load(bias + channels, channels < CHANNELS, 0).to(tl.float32)
    if SILU:
        total *= tl.sigmoid(total)
    tl.store(output + tokens.to(tl.int64) * CHANNELS + channels, total.to(output.dtype.element_ty), inside)


def packed_convolution(states: Tensor, weight: Tensor, bias: Tensor | None, first: Tensor, silu: bool) -> Tensor:
    """[tokens, channels] in and out. `weight` is [channels, taps], and `first` gives where each token's text begins."""
    states = states if states.stride(1) == 1 else states.contiguous()
    (length, channels), output = states.shape, states.new_empty(states.shape)
    launch(
        _convolve, (triton.cdiv(length, ROWS), triton.cdiv(channels, COLUMNS)),
        states, weight.T.contiguous(), bias, first, output, states.stride(0), length,
        CHANNELS=channels, TAPS=weight.shape[1], SILU=silu, ROWS=ROWS, COLUMNS=COLUMNS,
    )  # fmt: skip
    return output
