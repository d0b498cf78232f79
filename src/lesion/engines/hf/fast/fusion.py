"""Swap a model's experts, norms and rotary embedding for faster ones, where they provably compute the same."""

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lesion.engines.hf.fast import cpu
from lesion.engines.hf.patching import patched
from lesion.routing.sites import Routers

Patch = tuple[Any, str, Callable[..., Any]]


class Fusion:
    def __init__(self, model: nn.Module, routers: Routers, device: torch.device) -> None:
        self.patches: list[Patch] = []
        experts = [site.experts[0] for site in routers.sites]
        self.gap = next(filter(None, map(experts_gap, experts)), None)
        """Why the experts take the library's path, if they do."""
        forward: Callable[..., Tensor] = cpu.experts_forward
        normalize: Callable[..., Tensor] = cpu.norm_forward
        if device.type == "cuda":
            from lesion.engines.kernels.experts import experts_forward as forward
            from lesion.engines.kernels.norm import norm_forward as normalize

            self.patches += _rotary_patches(routers.backbone)
        else:
            self.patches += [
                (module, "forward", partial(cpu.linear_forward, module))
                for module in model.modules()
                if type(module) is nn.Linear and is_stock(module)
            ]
        self.patches += [
            (module, "forward", partial(normalize, module, *form))
            for module in routers.backbone.modules()
            if "Norm" in type(module).__name__ and (form := norm_form(module))
        ]
        if not self.gap:
            self.patches += [(module, "forward", partial(forward, module)) for module in experts]

    @contextmanager
    def applied(self) -> Iterator[None]:
        with ExitStack() as stack:
            for patch in self.patches:
                stack.enter_context(patched(*patch))
            yield


def is_stock(module: nn.Module) -> bool:
    """False once a quantizer, accelerate or the user has put in a forward pass of their own."""
    return "forward" not in vars(module)


def experts_gap(module: Any) -> str | None:
    weights = dict(module.named_parameters())
    if set(weights) != {"gate_up_proj", "down_proj"} or weights["down_proj"].element_size() < 2 or not is_stock(module):
        return "they have biases, norms, quantized weights or no gate"
    if getattr(module, "is_transposed", True) or not module.is_concatenated or module._is_expert_parallel:
        return "their weights are stored in another layout"
    if any(size % 8 for size in module.down_proj.shape[1:]):
        return "their sizes are not multiples of 8"
    gate, value = (100 * torch.randn(2, 4, 256, generator=torch.Generator().manual_seed(0)) ** 3).float()
    if not torch.allclose(module._apply_gate(torch.cat([gate, value], -1)), F.silu(gate) * value, atol=1e-4):
        return "their activation is not a plain gated SiLU"
    return None


def norm_form(module: nn.Module) -> tuple[float, bool, float] | None:
    """Epsilon, whether the mean is removed, and what is added to the weight: found by trying, not from the name."""
    weights = dict(module.named_parameters())
    eps = getattr(module, "variance_epsilon", getattr(module, "eps", None))
    plain = set(weights) == {"weight"} and weights["weight"].ndim == 1 and is_stock(module)
    if not plain or eps is None or len(inspect.signature(module.forward).parameters) != 1:
        return None
    sample = torch.randn(3, len(weights["weight"]), generator=torch.Generator().manual_seed(0)) + 0.5
    weight, rows = sample[0], sample[1:] * torch.tensor([[1.0], [eps**0.5]])
    theirs = torch.func.functional_call(module, {"weight": weight}, rows)
    for centred in (False, True):
        normal = F.rms_norm(rows - centred * rows.mean(-1, keepdim=True), weight.shape, eps=eps)
        for offset in (0.0, 1.0):
            if theirs.shape == normal.shape and torch.allclose(theirs, normal * (weight + offset), atol=1e-4):
                return eps, centred, offset
    return None


def _rotary_patches(backbone: nn.Module) -> Iterator[Patch]:
    for source in {sys.modules[type(module).__module__] for module in backbone.modules()}:
        if original := getattr(source, "apply_rotary_pos_emb", None):
            yield source, "apply_rotary_pos_emb", partial(_rotate, original)


def _rotate(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    from lesion.engines.kernels.rotary import rotate

    if len(args) == 4 and not kwargs and args[0].ndim == 4 and args[0].is_cuda:
        query, key, cos, sin = args
        fits = cos.shape == (query.shape[0], *query.shape[2:]) and key.shape[2:] == query.shape[2:]
        if fits and (interleaved := rotary_form(original, query.shape[-1])) is not None:
            return rotate(query, cos, sin, interleaved), rotate(key, cos, sin, interleaved)
    return original(*args, **kwargs)


@cache
def rotary_form(original: Callable[..., Any], size: int) -> bool | None:
    """True if neighbouring channels form the rotated pairs, False if the two halves do, None if neither."""
    states, cos, sin = torch.randn(3, 1, 5, size, generator=torch.Generator().manual_seed(0))
    theirs = original(states[None], states[None], cos, sin)[0]
    for interleaved, shape, axis in ((False, (2, -1), -2), (True, (-1, 2), -1)):
        first, second = states.unflatten(-1, shape).unbind(axis)
        if torch.allclose(theirs, states * cos + torch.stack([-second, first], axis).flatten(-2) * sin, atol=1e-5):
            return interleaved
    return None
