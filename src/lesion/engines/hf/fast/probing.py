"""Recognize a model's experts and norms by calling them on known numbers, not by their names."""

import inspect
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import chain, product
from typing import Any, get_args

import torch
from torch import Tensor, nn

from lesion.core.patching import patched
from lesion.engines.hf.stock import is_hooked, is_stock, settings_of
from lesion.engines.kernels.forms import Activation, Curve, ExpertsForm, Gating, NormForm

SAMPLE = 100 * torch.randn(4, 512, generator=torch.Generator().manual_seed(0), device="cpu", dtype=torch.float32) ** 5
"""Inputs of an activation, from near 0 to far past any limit."""
PROJECTIONS = ("gate_proj", "up_proj", "down_proj")
_norm_forms: dict[Any, NormForm | None] = {}
"""A model has hundreds of norms, and a few kinds of them."""


def experts_forms(modules: list[nn.Module]) -> list[ExpertsForm] | str:
    """The form of each layer's experts, or why some have none."""
    forms: list[ExpertsForm] = []
    for module in modules:
        form = _experts_form(module, likely=[each.activation for each in forms[-1:]])
        if isinstance(form, str):
            return form
        forms.append(form)
    return forms


def _experts_form(module: Any, likely: list[Activation]) -> ExpertsForm | str:
    activate: Callable[[Tensor], Tensor]
    if hasattr(module, "is_transposed"):  # transformers describes their layout
        interleaved = module.has_gate and not module.is_concatenated
        form = ExpertsForm(Activation(), module.has_gate, interleaved, module.is_transposed, module.has_bias)
        activate = module._apply_gate if module.has_gate else module.act_fn
        if module._is_expert_parallel or module.has_post_expert_norm:
            return "they are spread over ranks, or each has a norm"
    elif type(module).__name__ == "Llama4TextExperts":
        form = ExpertsForm(transposed=True)

        def activate(projected: Tensor) -> Tensor:
            gate, value = projected.chunk(2, -1)
            return module.act_fn(gate) * value

    else:
        return "their weights are stored in another layout"
    weights, names = dict(module.named_parameters()), {form.up_name, "down_proj"}
    if form.biased:
        names |= {f"{name}_bias" for name in names}
    if set(weights) != names or weights["down_proj"].element_size() < 2 or not is_stock(module):
        return "they have quantized or further weights"
    if any(size % 8 for size in module.down_proj.shape[1:]):
        return "their sizes are not multiples of 8"
    theirs = activate(SAMPLE.clone())
    for activation in chain(likely, _activations(module)):
        candidate = replace(form, activation=activation)
        if _agree(candidate.activate(SAMPLE), theirs):
            return candidate
    return "their activation is of an unknown form"


def gated_curve(module: Any) -> Curve | None:
    """The curve of a shared expert or dense layer that computes `down(curve(gate(x)) * up(x))` and nothing else."""
    parts = [module._modules.get(name) for name in PROJECTIONS]
    if any(type(part) is not nn.Linear for part in parts) or not is_stock(module) or is_hooked(module):
        return None
    if len(list(module.parameters())) != sum(len(part._parameters) - (part.bias is None) for part in parts):
        return None
    gate, value = SAMPLE.chunk(2, -1)
    with (
        patched(module.gate_proj, "forward", lambda x: gate * x),
        patched(module.up_proj, "forward", lambda x: value * x),
        patched(module.down_proj, "forward", torch.clone),
    ):
        try:
            theirs = module(torch.ones_like(gate))
        except (RuntimeError, ValueError, TypeError, IndexError):  # it wants other shapes or inputs
            return None
    return next((curve for curve in get_args(Curve) if _agree(Activation(curve)(gate, value), theirs)), None)


def _agree(ours: Tensor, theirs: Any) -> bool:
    """Within 1e-4: absolute for small numbers, and relative for large ones."""
    alike = isinstance(theirs, Tensor) and theirs.shape == ours.shape
    return alike and torch.allclose(ours.asinh(), theirs.asinh(), atol=1e-4, rtol=0)


def _activations(module: nn.Module) -> Iterator[Activation]:
    """Any number that the module holds may be its limit or slope."""
    settings = [value for part in module.modules() for value in vars(part).values()]
    numbers = sorted({float(value) for value in settings if type(value) in (int, float) and 0 < value < 1e3})
    for curve in get_args(Curve):
        yield Activation(curve)
    for slope, limit, limits_curve, shift in product([1.0, *numbers], [None, *numbers], (False, True), (0.0, 1.0)):
        yield Activation("silu", slope, limit, limits_curve, shift)


def norm_form(module: nn.Module) -> NormForm | None:
    if not is_stock(module) or is_hooked(module):
        return None
    if hasattr(module, "config") or list(module.children()):
        return _norm_form(module)
    kind = settings_of(module)
    if kind not in _norm_forms:
        _norm_forms[kind] = _norm_form(module)
    return _norm_forms[kind]


def _norm_form(module: nn.Module) -> NormForm | None:
    weights = dict(module.named_parameters())
    eps = getattr(module, "variance_epsilon", getattr(module, "eps", None))
    inputs = len(inspect.signature(module.forward).parameters)
    plain = all(name == "weight" and weight.ndim == 1 for name, weight in weights.items())
    if not plain or eps is None or inputs > 2 or list(module.buffers()):
        return None
    size = len(weights["weight"]) if weights else 64
    weight, *sample = torch.randn(5, size, generator=torch.Generator().manual_seed(0)) + 0.5
    rows, gate = torch.stack(sample[:2]) * torch.tensor([[1.0], [eps**0.5]]), torch.stack(sample[2:])
    try:
        theirs = torch.func.functional_call(module, dict.fromkeys(weights, weight), (rows, gate)[:inputs])
    except (RuntimeError, ValueError, TypeError, IndexError):  # it wants other shapes, or its second input is no gate
        return None
    for centred, offset, gating in product((False, True), (0.0, 1.0), get_args(Gating) if inputs == 2 else [None]):
        form = NormForm(eps, centred, offset, gating)
        ours = form(rows, weight if weights else None, gate if gating else None)
        if isinstance(theirs, Tensor) and theirs.shape == ours.shape and torch.allclose(theirs, ours, atol=1e-4):
            return form
    return None
