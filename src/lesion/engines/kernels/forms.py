"""The parameters that tell one architecture's experts, norms and rotary embedding from another's.

Each form can compute what it describes in plain torch, which is how a model's own part is recognized.
"""

from dataclasses import dataclass
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

Curve = Literal["silu", "gelu_tanh", "gelu", "relu2"]
Gating = Literal["silu_after", "sigmoid_after", "silu_before"]


@dataclass(frozen=True)
class Activation:
    """`curve(gate) * (value + shift)`, with the value within `limit` and the gate below it."""

    curve: Curve = "silu"
    slope: float = 1.0
    """Of SiLU's sigmoid."""
    limit: float | None = None
    limits_curve: bool = False
    """The limit holds for the curve's result, and not for its argument."""
    shift: float = 0.0

    def __call__(self, gate: Tensor, value: Tensor | None) -> Tensor:
        if self.limit is not None and not self.limits_curve:
            gate = gate.clamp(max=self.limit)
        result = self._curved(gate)
        if self.limit is not None and self.limits_curve:
            result = result.clamp(max=self.limit)
        if value is None:
            return result
        if self.limit is not None:
            value = value.clamp(-self.limit, self.limit)
        return result.mul_(value + self.shift if self.shift else value)

    def _curved(self, gate: Tensor) -> Tensor:
        if self.curve == "silu":
            return F.silu(gate) if self.slope == 1 else gate * (self.slope * gate).sigmoid()
        if self.curve == "relu2":
            return gate.relu().square()
        return F.gelu(gate, approximate="tanh" if self.curve == "gelu_tanh" else "none")


@dataclass(frozen=True)
class ExpertsForm:
    activation: Activation = Activation()
    gated: bool = True
    interleaved: bool = False
    """Gates and values alternate, and are not two halves."""
    transposed: bool = False
    """Matrices are [experts, inputs, outputs]."""
    biased: bool = False

    @property
    def up_name(self) -> str:
        return "gate_up_proj" if self.gated else "up_proj"

    def activate(self, projected: Tensor) -> Tensor:
        if not self.gated:
            return self.activation(projected, None)
        gate, value = (projected[..., ::2], projected[..., 1::2]) if self.interleaved else projected.chunk(2, -1)
        return self.activation(gate, value)


@dataclass(frozen=True)
class NormForm:
    eps: float
    centred: bool = False
    offset: float = 0.0
    """Added to the weight."""
    gating: Gating | None = None

    def __call__(self, rows: Tensor, weight: Tensor | None, gate: Tensor | None = None) -> Tensor:
        """In place, on one fp32 copy."""
        result = rows.to(torch.float32, copy=True)
        if gate is not None and self.gating == "silu_before":
            result *= F.silu(gate.float())
        if self.centred:
            result -= result.mean(-1, keepdim=True)
        mean_square = torch.linalg.vector_norm(result, dim=-1, keepdim=True).square() / result.shape[-1]
        result *= (mean_square + self.eps).rsqrt()
        if weight is not None:
            result *= weight.float() + self.offset
        if gate is not None and self.gating != "silu_before":
            result *= F.silu(gate.float()) if self.gating == "silu_after" else gate.float().sigmoid()
        return result.to(rows.dtype)


@dataclass(frozen=True)
class RotaryForm:
    """The first `width` channels of a head are mixed in pairs, which are neighbours or lie in the two halves."""

    width: int
    reads_neighbours: bool
    writes_neighbours: bool
    head_axis: int

    def units(self, size: int, device: torch.device) -> Tensor:
        """[2, size]: ones at the first, and at the second, channel of every pair.

        Rotating them gives the tables: what each member of a pair adds to each output channel.
        """
        channels = torch.arange(size, device=device)
        second = channels % 2 == 1 if self.reads_neighbours else channels >= self.width // 2
        return (torch.stack([~second, second]) & (channels < self.width)).float()

    def __call__(self, states: Tensor, tables: Tensor) -> Tensor:
        """[..., heads, size] and [..., 2, size]."""
        turned = states[..., : self.width]
        pair = (turned[..., ::2], turned[..., 1::2]) if self.reads_neighbours else turned.chunk(2, -1)
        first, second = (
            each.repeat_interleave(2, -1) if self.writes_neighbours else torch.cat([each, each], -1) for each in pair
        )
        mixed = first * tables[..., :1, : self.width] + second * tables[..., 1:, : self.width]
        return torch.cat([mixed, states[..., self.width :]], -1)
