"""The activations of `forms.Activation`, inside a kernel or as one of their own."""

import triton
import triton.language as tl
from torch import Tensor

from lesion.engines.kernels.forms import Curve
from lesion.engines.kernels.launching import launch

BLOCK = 2048


@triton.jit
def curved(x: tl.tensor, CURVE: tl.constexpr, SLOPE: tl.constexpr) -> tl.tensor:
    if CURVE == "silu":
        y = x * tl.sigmoid(SLOPE * x)
    elif CURVE == "gelu_tanh":
        y = x * tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
    elif CURVE == "gelu":
        y = 0.5 * x * (1 + tl.erf(0.7071067811865476 * x))
    else:
        y = tl.where(x < 0, 0, x * x)
    return y


@triton.jit
def _gate(gates: tl.tensor, values: tl.tensor, count: int, CURVE: tl.constexpr, BLOCK: tl.constexpr) -> None:
    places = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    gate = tl.load(gates + places, places < count).to(tl.float32)
    value = tl.load(values + places, places < count).to(tl.float32)
    tl.store(values + places, (curved(gate, CURVE, 1.0) * value).to(values.dtype.element_ty), places < count)


def gated(curve: Curve, gates: Tensor, values: Tensor) -> Tensor:
    """`curve(gates) * values`, written over the values."""
    gates, values, count = gates.contiguous(), values.contiguous(), values.numel()
    launch(_gate, (triton.cdiv(count, BLOCK),), gates, values, count, CURVE=curve, BLOCK=BLOCK)
    return values
