"""See the routing decision where the experts receive it, whatever form the architecture gives it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from lesion.core.experts import Layout
from lesion.routing.sites import Site

Observer = Callable[[Tensor, Tensor], Tensor | None]
"""Takes indices and weights, both [tokens, k], and may return new weights. Index E means "no expert"."""


def tap(site: Site, layout: Layout, observe: Observer) -> RemovableHandle:
    nobody, active = layout.experts, layout.active

    def on_indices(_: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        hidden, indices, weights, *rest = (*args, *kwargs.values())
        if site.columns > nobody:  # a slot spent on doing nothing arrives as a dummy id with weight 0
            indices = indices.masked_fill((weights == 0) | (indices >= nobody), nobody)
        changed = observe(indices.reshape(-1, active), weights.reshape(-1, active))
        if changed is None:
            return None
        return (hidden, (*args, *kwargs.values())[1], changed.view_as(weights), *rest), {}

    def on_dense(_: Any, __: Any, output: tuple[Tensor, ...]) -> Any:
        gates, *rest = output  # [tokens, E]
        weights, indices = gates.topk(active)
        changed = observe(indices.masked_fill(weights == 0, nobody), weights)
        return None if changed is None else (gates.scatter(1, indices, changed), *rest)

    def on_sorted(_: Any, __: Any, output: tuple[Any, ...]) -> Any:
        slots, tokens, gates, sizes, *rest = output
        experts = torch.arange(nobody, device=slots.device).repeat_interleave(slots.new_tensor(sizes))
        unsort = slots.argsort()
        changed = observe(experts[unsort].view(-1, active), gates[unsort].view(-1, active))
        return None if changed is None else (slots, tokens, changed.flatten()[slots], sizes, *rest)

    if site.handover == "indices":
        return site.experts[0].register_forward_pre_hook(on_indices, with_kwargs=True)
    return site.router.register_forward_hook(on_dense if site.handover == "dense" else on_sorted)
