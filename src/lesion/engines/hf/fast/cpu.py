"""Matrix products, convolutions, experts and attention, tuned for processors."""

import ctypes
import platform
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.activations import ACT2FN

from lesion.engines.kernels.forms import ExpertsForm

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3
FEW_ROWS = 4
"""Up to here a product is bound by reading the weights, and widening them would only add to that."""
ROW_STEP = 16
"""oneDNN compiles a kernel for each number of rows that it meets, so experts get a multiple of this."""
QUERY_BLOCK = 128
CACHED_ROWS = 64
"""Of a block of logits, so that several passes over them stay in cache."""
IS_X86 = platform.machine().lower() in ("x86_64", "amd64")
HAS_AVX512 = torch.backends.cpu.get_cpu_capability() == "AVX512"


@cache
def is_emulated(dtype: torch.dtype) -> bool:
    """Whether this processor lacks instructions for matrix products in this type."""
    if dtype == torch.float32 or not IS_X86:
        return False
    return dtype != torch.bfloat16 or not torch.cpu._is_avx512_bf16_supported()


@cache
def keep_freed_memory() -> None:
    """glibc hands every large tensor back to the system, and faulting it in again costs a tenth of the time."""
    if platform.libc_ver()[0] == "glibc":
        set_option = ctypes.CDLL(None).mallopt
        set_option(M_MMAP_THRESHOLD, 2**25)
        set_option(M_TRIM_THRESHOLD, 2**29)


def wide(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.is_cpu and is_emulated(tensor.dtype) else tensor


def linear(rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`. A half-precision product multiplies exactly, adds in fp32 and rounds once; so does this."""
    if rows.shape[:-1].numel() <= FEW_ROWS:
        return F.linear(rows, weight, bias)
    left, right, added = wide(rows), wide(weight), None if bias is None else wide(bias)
    if HAS_AVX512 and left.is_cpu and left.dtype == torch.float32 and not torch.is_grad_enabled():
        # torch gives fp32 to MKL, which leaves AVX-512 unused on AMD processors. With AVX2 alone, MKL is the faster.
        return torch.ops.mkldnn._linear_pointwise(left, right, added, "none", [], "").to(rows.dtype)
    return F.linear(left, right, added).to(rows.dtype)


def linear_forward(module: Any, rows: Tensor) -> Tensor:
    return linear(rows, module.weight, module.bias)


def causal_convolution(
    states: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    dilation: int = 1,
    **_: Any,
) -> Tensor:
    """[rows, channels, tokens] in and out. `conv1d` would move the channels first in memory, and is 3 times slower."""
    channels, width = weight.shape
    image = states.to(weight.dtype)[:, :, None].contiguous(memory_format=torch.channels_last)
    padding = (0, (width - 1) * dilation)
    output = F.conv2d(image, weight[:, None, None], bias, 1, padding, (1, dilation), channels)
    output = output[:, :, 0, : states.shape[2]]
    return (output if activation is None else ACT2FN[activation](output)).to(states.dtype)


def logsumexp(rows: Tensor) -> Tensor:
    """Overwrites `rows`. `exp` is ten times slower where it underflows, and those terms add nothing."""
    peaks = rows.amax(-1, keepdim=True)
    return rows.sub_(peaks).clamp_(min=-80).exp_().sum(-1).log_() + peaks[:, 0]


def experts_forward(module: Any, form: ExpertsForm, hidden: Tensor, indices: Tensor, weights: Tensor) -> Tensor:
    """One sort, then one pair of products for each expert, on rows few enough to stay in cache."""
    ups, downs = getattr(module, form.up_name), module.down_proj
    if form.transposed:
        ups, downs = ups.mT, downs.mT
    flat = indices.flatten()
    order = flat.argsort(stable=True)
    sizes = flat.bincount(minlength=len(downs)).tolist()
    tokens, gates = (order // indices.shape[1]).split(sizes), weights.flatten()[order].split(sizes)
    output = torch.zeros_like(hidden, dtype=torch.float32)
    for expert, (up, down) in enumerate(zip(ups, downs, strict=True)):
        if size := sizes[expert]:
            spare = (0, -size % ROW_STEP if size > ROW_STEP else 0)
            bias = getattr(module, f"{form.up_name}_bias")[expert] if form.biased else None
            inner = form.activate(linear(hidden.index_select(0, F.pad(tokens[expert], spare)), up, bias))
            written = linear(inner.mul_(F.pad(gates[expert], spare)[:, None]), down)[:size].float()
            if form.biased:
                written = written.addr(gates[expert].float(), module.down_proj_bias[expert].float())
            output.index_add_(0, tokens[expert], written)
    return output.to(hidden.dtype)


def attend(
    query: Tensor, key: Tensor, value: Tensor, earliest: Tensor, scale: float, sinks: Tensor | None, cap: float | None
) -> Tensor:
    """One text, as [1, heads, tokens, size]. `earliest` gives the first key that each token sees."""
    length, plain = len(earliest), sinks is None and cap is None
    if plain and not earliest[-1]:
        return F.scaled_dot_product_attention(query, key, value, is_causal=True, scale=scale, enable_gqa=True)
    places = torch.arange(length)
    visible = (places <= places[:, None]) & (places >= earliest[:, None])  # [queries, keys]
    if plain:
        return F.scaled_dot_product_attention(query, key, value, visible, scale=scale, enable_gqa=True)
    grouped, outputs = query[0].unflatten(0, (key.shape[1], -1)), []  # [key heads, group, tokens, size]
    for start in range(0, length, QUERY_BLOCK):
        rows, keys = slice(start, start + QUERY_BLOCK), slice(int(earliest[start]), start + QUERY_BLOCK)
        scores = torch.einsum("hgqd,hkd->hgqk", grouped[:, :, rows], key[0, :, keys]).float().mul_(scale)
        if cap is not None:
            scores = scores.div_(cap).tanh_().mul_(cap)
        scores = scores.masked_fill_(~visible[rows, keys], -torch.inf)
        if sinks is not None:  # a sink is one more key, whose value is 0
            scores = torch.cat([scores, sinks.view(len(scores), -1, 1, 1).expand(*scores.shape[:3], 1)], -1)
        values = value[0, :, keys]
        shares = scores.softmax(-1)[..., : values.shape[1]].to(values.dtype)
        outputs.append(torch.einsum("hgqk,hkd->hgqd", shares, values))
    return torch.cat(outputs, 2).flatten(0, 1)[None]
