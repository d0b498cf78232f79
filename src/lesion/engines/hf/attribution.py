"""Estimate every expert's ablation effect from a few gradient passes.

A masked expert is replaced by the runner-up, so the router is asked again without each expert, and the change d in the
layer's output is priced to second order: g.d + (d'Fd) / 2, with g the loss gradient and F its Fisher information.

T tokens, E experts, H hidden size, P gradient passes.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lesion.core.attribution import Attribution
from lesion.core.batching import batches
from lesion.core.errors import LesionError
from lesion.core.requests import Floats, Span
from lesion.engines.hf.batch import Batch
from lesion.engines.hf.memory import footprint
from lesion.engines.hf.runner import Path, Runner
from lesion.engines.protocol import Advance
from lesion.routing.edits import LayerEdit
from lesion.routing.selection import Selection
from lesion.routing.sites import Routers, Site

FISHER_SAMPLES = 4
MOST_TOKENS = {"cpu": 512, "cuda": 8192}


@dataclass
class Seen:
    router_call: tuple[tuple[Any, ...], dict[str, Any]]
    router_output: Any = None
    experts_call: tuple[Tensor, ...] = ()
    output: Tensor | None = None


def require_support(routers: Routers) -> None:
    site = routers.sites[0]
    if site.handover != "indices" or site.selector is not site.router or site.columns != routers.layout.experts:
        raise LesionError(
            'The fast causal estimate does not cover this router. Set `estimate = "exact"` in [families].'
        )


def attribute(
    runner: Runner, texts: Sequence[Sequence[int]], asked: Attribution, room: int, advance: Advance
) -> Floats:
    layout = runner.routers.layout
    kept_per_token = 2 * len(runner.routers.layers) * footprint(runner.model, runner.routers).work_per_token
    budget = max(1, min(MOST_TOKENS[runner.device.type], room // kept_per_token))
    effects = np.zeros((len(texts), len(layout.layers), layout.experts))
    with ExitStack() as stack:
        for weight in runner.model.parameters():
            stack.callback(weight.requires_grad_, weight.requires_grad)
            weight.requires_grad_(False)
        # The Triton kernels have no backward pass; the processor's path is plain torch.
        stack.enter_context(
            runner.engaged(Path(fused=runner.path.fused and runner.device.type == "cpu"), gradients=True)
        )
        for group in batches([len(text) for text in texts], budget, padded=True):
            batch = Batch([Span(tuple(texts[index])) for index in group], False, runner.device)
            effects[group] = _batch_effects(runner, batch, asked.operator)[batch.row_of]
            advance(len(batch.real))
    return effects


def _batch_effects(runner: Runner, batch: Batch, operator: str) -> Floats:
    sites = runner.routers.sites
    seen: dict[int, Seen] = {}

    def on_router(row: int, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
        if row in seen:
            raise LesionError('This model runs a layer twice. Set `estimate = "exact"` in [families].')
        seen[row] = Seen((args, kwargs), output)

    def on_experts(row: int, _: Any, args: tuple[Tensor, ...], kwargs: dict[str, Tensor], output: Tensor) -> Tensor:
        seen[row].experts_call, seen[row].output = (*args, *kwargs.values()), output.requires_grad_()
        return output.clone()  # blocks add their shared expert in place

    with ExitStack() as hooks:
        for site in sites:
            hooks.enter_context(site.router.register_forward_hook(partial(on_router, site.row), with_kwargs=True))
            hooks.enter_context(site.experts[0].register_forward_hook(partial(on_experts, site.row), with_kwargs=True))
        final = runner.stack.whole(batch).flatten(0, 1)[batch.positions]
    logits = runner.finish(runner.model.get_output_embeddings()(final)[:, : runner.finish.width])
    stream = torch.Generator(logits.device).manual_seed(0)
    sampled = torch.multinomial(logits.detach().softmax(-1), FISHER_SAMPLES, replacement=True, generator=stream)
    outputs: list[Any] = [seen[site.row].output for site in sites]
    passes = [
        torch.autograd.grad(F.cross_entropy(logits, labels, reduction="sum"), outputs, retain_graph=True)
        for labels in (batch.targets, *sampled.T)
    ]
    totals = torch.zeros(len(batch.lengths) + 1, len(sites), runner.routers.layout.experts, dtype=torch.float64)
    with torch.no_grad():
        for site in sites:
            gradients = torch.stack([each[site.row] for each in passes]).float()  # [P, T, H]
            slopes = _slopes(runner.routers, site, seen[site.row], gradients, operator)  # [P, T, E]
            by_token = slopes[0] + slopes[1:].square().mean(0) / 2
            totals[:, site.row].index_add_(0, batch.owners.cpu(), by_token.double().cpu())
    return totals[:-1].numpy() / batch.lengths[:, None, None]


def _slopes(routers: Routers, site: Site, seen: Seen, gradients: Tensor, operator: str) -> Tensor:
    """[P, T, E]: each gradient's product with the change in a token's output when one expert is ablated."""
    hidden, indices, weights = seen.experts_call
    count, device = routers.layout.experts, hidden.device
    at_indices, at_weights = (
        next(
            at
            for at, value in enumerate(seen.router_output)
            if value.shape == like.shape and value.dtype.is_floating_point == like.dtype.is_floating_point
        )
        for like in (indices, weights)
    )
    choices = [(indices, weights)]
    for banned in torch.eye(count, count + 1, dtype=torch.bool, device=device):
        if operator == "zero":
            choices.append((indices, weights.masked_fill(banned[indices], 0)))
            continue
        with Selection(LayerEdit(mask=banned[None]), routers.layout, site.columns):
            rerouted = site.router.forward(*seen.router_call[0], **seen.router_call[1])
        choices.append((rerouted[at_indices], rerouted[at_weights]))

    needed = torch.zeros(len(hidden), count, dtype=torch.bool, device=device)
    for chosen, _ in choices:
        needed.scatter_(1, chosen, True)
    tokens, experts = needed.nonzero().T
    written = site.experts[0].forward(hidden[tokens], experts[:, None], weights.new_ones(len(tokens), 1)).float()
    products = gradients.new_zeros(len(gradients), len(hidden), count)  # [P, T, E]
    products[:, tokens, experts] = torch.stack([(gradient[tokens] * written).sum(-1) for gradient in gradients])
    before, *after = (
        (products.gather(2, chosen.expand(len(products), -1, -1)) * gates.float()).sum(-1) for chosen, gates in choices
    )
    return torch.stack(after, -1) - before[..., None]
