"""Matrix products, norms and experts, tuned for processors."""

import ctypes
import platform
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3
FEW_ROWS = 4
"""Up to here a product is bound by reading the weights, and widening them would only add to that."""
ROW_STEP = 16
"""oneDNN compiles a kernel for each number of rows that it meets, so experts get a multiple of this."""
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


def norm_forward(module: Any, eps: float, centred: bool, offset: float, hidden: Tensor) -> Tensor:
    """In place, on one fp32 copy."""
    if hidden.dtype != module.weight.dtype or torch.is_grad_enabled():
        return type(module).forward(module, hidden)
    rows = hidden.to(torch.float32, copy=True)
    if centred:
        rows -= rows.mean(-1, keepdim=True)
    mean_square = torch.linalg.vector_norm(rows, dim=-1, keepdim=True).square() / rows.shape[-1]
    return rows.mul_((mean_square + eps).rsqrt()).mul_(module.weight.float() + offset).to(hidden.dtype)


def experts_forward(module: Any, hidden: Tensor, indices: Tensor, weights: Tensor) -> Tensor:
    """One sort, then one pair of products for each expert, on rows few enough to stay in cache."""
    flat = indices.flatten()
    order = flat.argsort(stable=True)
    sizes = flat.bincount(minlength=len(module.down_proj)).tolist()
    tokens, gates = (order // indices.shape[1]).split(sizes), weights.flatten()[order].split(sizes)
    output = torch.zeros_like(hidden, dtype=torch.float32)
    for expert, (up, down) in enumerate(zip(module.gate_up_proj, module.down_proj, strict=True)):
        if size := sizes[expert]:
            spare = (0, -size % ROW_STEP if size > ROW_STEP else 0)
            gate, value = linear(hidden.index_select(0, F.pad(tokens[expert], spare)), up).chunk(2, -1)
            inner = F.silu(gate).mul_(value).mul_(F.pad(gates[expert], spare)[:, None])
            output.index_add_(0, tokens[expert], linear(inner, down)[:size].float())
    return output.to(hidden.dtype)
