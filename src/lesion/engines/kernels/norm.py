"""RMS norm and bias-free layer norm, with or without a gate, in one read and one write."""

import triton
import triton.language as tl
from torch import Tensor

from lesion.engines.kernels.forms import NormForm
from lesion.engines.kernels.launching import launch


@triton.jit(do_not_specialize=["count"])
def _norm(
    inputs: tl.tensor, weight: tl.tensor, gates: tl.tensor, output: tl.tensor, count: int, eps: float,
    CENTRED: tl.constexpr, OFFSET: tl.constexpr, GATING: tl.constexpr, SIZE: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.arange(0, triton.next_power_of_2(SIZE))[None, :]
    inside = (rows < count) & (columns < SIZE)
    x = tl.load(inputs + rows * SIZE + columns, inside, 0).to(tl.float32)
    if gates is not None:
        gate = tl.load(gates + rows * SIZE + columns, inside, 0).to(tl.float32)
        gate = tl.sigmoid(gate) if GATING == "sigmoid_after" else gate * tl.sigmoid(gate)
        if GATING == "silu_before":
            x *= gate
    if CENTRED:
        x = tl.where(inside, x - tl.sum(x, 1)[:, None] / SIZE, 0)
    x *= tl.rsqrt(tl.sum(x * x, 1) / SIZE + eps)[:, None]
    if weight is not None:
        x *= tl.load(weight + columns, columns < SIZE, 0).to(tl.float32) + OFFSET
    if gates is not None and GATING != "silu_before":
        x *= gate
    tl.store(output + rows * SIZE + columns, x.to(output.dtype.element_ty), inside)


def normalize(form: NormForm, hidden: Tensor, weight: Tensor | None, gate: Tensor | None = None) -> Tensor:
    hidden, size = hidden.contiguous(), hidden.shape[-1]
    count, rows = hidden.numel() // size, max(1, 4096 // triton.next_power_of_2(size))
    output = hidden.new_empty(hidden.shape)
    launch(
        _norm, (triton.cdiv(count, rows),), hidden, weight, None if gate is None else gate.contiguous(), output, count,
        form.eps, CENTRED=form.centred, OFFSET=form.offset, GATING=form.gating, SIZE=size, ROWS=rows,
        num_warps=4 if size <= 4096 else 8,
    )  # fmt: skip
    return output
