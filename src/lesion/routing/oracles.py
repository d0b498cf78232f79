"""Check mask, zero, inject and record on a model against what its weights say, apart from the leak counter."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from lesion.core.errors import RunError
from lesion.core.experts import ExpertSet, Layout
from lesion.routing.contexts import inject, mask
from lesion.routing.recording import record
from lesion.routing.selection import MAX, SOFTMAX, TOPK
from lesion.routing.sites import Routers, Site, find_routers


def expert_weights(site: Site, layout: Layout, expert: int) -> list[Tensor]:
    """Views of all that belongs to one expert."""
    views = []
    for module in site.experts:
        for name, tensor in module.state_dict().items():
            if name.partition(".")[0].isdecimal():  # a module for each expert
                views += [tensor] * (name.partition(".")[0] == str(expert))
            elif tensor.ndim > 1 and len(tensor) % layout.experts == 0:
                views.append(tensor.unflatten(0, (layout.experts, -1))[expert])
    return views


def router_tensors(site: Site, layout: Layout) -> list[Tensor]:
    """Views whose first dimension has a row for each expert: router weights, and selection biases."""
    widths = {layout.experts, site.columns, layout.experts + getattr(site.router, "n_shared_experts", 0)}
    own = {name: tensor for name, tensor in site.block.state_dict().items() if "." not in name}
    tensors = (tensor.squeeze(0) for tensor in (site.router.state_dict() | own).values() if tensor.ndim)
    return [tensor for tensor in tensors if tensor.ndim and len(tensor) in widths]


@contextmanager
def overwritten(views: list[Tensor], make: Callable[[Tensor], Tensor]) -> Iterator[None]:
    kept = [view.to("cpu", copy=True) for view in views]
    try:
        for view in views:
            view.copy_(make(view))
        yield
    finally:
        for view, original in zip(views, kept, strict=True):
            view.copy_(original)


def _noise(view: Tensor) -> Tensor:
    return (
        torch.randn(view.shape, generator=torch.Generator().manual_seed(0)).abs()
        if view.is_floating_point()
        else view.flip(-1)
    )


@torch.no_grad()
def run_checks(model: Any, ids: Tensor) -> dict[str, bool]:
    routers = find_routers(model)
    layout = routers.layout

    def logits() -> Tensor:
        return model(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False).logits

    with record(model) as routing:
        plain = logits()
    busiest = np.argsort(-routing.counts, axis=1, kind="stable").tolist()
    masked: ExpertSet = {
        layer: order[: 1 if layout.mask_fault(order[:2]) else 2]
        for layer, order in zip(layout.layers, busiest, strict=True)
    }
    idlest: ExpertSet = {layer: order[-1:] for layer, order in zip(layout.layers, busiest, strict=True)}
    members = [(site, expert) for site in routers.sites for expert in masked[site.layer]]
    weights = [view for site, expert in members for view in expert_weights(site, layout, expert)]
    rows = [tensor[expert] for site, expert in members for tensor in router_tensors(site, layout)]
    slots = routing.counts.sum(1)

    def empty_mask() -> bool:
        with mask(model, {}):
            return torch.equal(logits(), plain)

    def noise_is_unseen() -> bool:
        with mask(model, masked):
            ablated = logits()
            with overwritten(weights + rows, _noise):
                return bool(weights and rows) and torch.equal(logits(), ablated) and not torch.equal(ablated, plain)

    def zero_is_no_output() -> bool:
        with mask(model, masked, operator="zero"):
            ablated = logits()
        with overwritten(weights, torch.zeros_like):
            return torch.allclose(logits(), ablated, atol=1e-5) and not torch.equal(ablated, plain)

    def forced_always_run() -> bool:
        with inject(model, idlest), record(model) as forced:
            logits()
        return all(forced.counts[row, idlest[layer][0]] >= ids.numel() for row, layer in enumerate(layout.layers))

    def all_counted() -> bool:
        due = ids.numel() * layout.active
        return bool(
            (slots <= due).all()
            if routers.sites[0].columns > layout.experts
            else (slots > 0).all() and not (slots % due).any()
        )

    checks = {
        "every token is counted in every MoE layer": all_counted,
        "an empty mask changes no logit": empty_mask,
        "noise in masked experts, their router rows and biases changes no logit": noise_is_unseen,
        "`zero` equals wiping the experts' weights": zero_is_no_output,
        "injected experts are selected for every token": forced_always_run,
    }
    return {name: _holds(check) for name, check in checks.items()}


def _holds(check: Callable[[], bool]) -> bool:
    try:
        return check()
    except RunError:
        return False


class _Steps(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.names: list[str] = []

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        named = (
            "softmax" if func in SOFTMAX else "top-k" if func in TOPK or func in MAX else getattr(func, "__name__", "")
        )
        if named in ("softmax", "top-k", "sigmoid", "softplus") and named not in self.names:
            self.names.append(named)
        return func(*args, **kwargs or {})


@torch.no_grad()
def routing_kind(model: Any, routers: Routers, ids: Tensor) -> str:
    """Such as `sigmoid, then top-k, with a selection bias, group-limited`, from what the router does."""
    site, layout, steps = routers.sites[0], routers.layout, _Steps()
    calls = []
    with site.selector.register_forward_pre_hook(lambda _, *call: calls.append(call), with_kwargs=True):
        model(input_ids=ids, use_cache=False)
    with steps:
        site.selector(*calls[0][0], **calls[0][1])
    names = [*site.router.state_dict(), *(name for name in site.block.state_dict() if "." not in name)]
    biased = any(mark in name for name in names for mark in ("correction_bias", "expert_bias", "balancing_bias"))
    traits = ["with a selection bias"] if biased else []
    if layout.active_groups < layout.groups:
        traits.append("group-limited")
    return ", ".join([", then ".join(steps.names), *traits])
