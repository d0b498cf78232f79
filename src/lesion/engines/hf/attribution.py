"""Estimate every expert's ablation effect from a few gradient passes.

A masked expert is replaced by the runner-up, so the router is asked again without each expert, and the change d in the
layer's output is priced to second order: g.d + (d'Fd) / 2, with g the loss gradient and F its Fisher information.

A text's first token counts only where its change is small. Models build their attention sink there, with outputs so
large that no such expansion holds, and the error repeats in every text.

T tokens, E experts, K experts a token, H hidden size, P gradient passes.
"""

from collections.abc import Iterator, Sequence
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
from lesion.core.conditions import Condition
from lesion.core.errors import LesionError
from lesion.core.requests import Floats, Span
from lesion.engines.hf.batch import Batch
from lesion.engines.hf.memory import footprint
from lesion.engines.hf.plan import ExecutionMode
from lesion.engines.hf.runner import Runner
from lesion.engines.protocol import Advance
from lesion.routing.edits import LayerEdit, compile_edits
from lesion.routing.selection import Selection
from lesion.routing.sites import Routers, Site

FISHER_SAMPLES = 4
LARGEST_FIRST_SLOPE, LARGEST_SQUARE = 0.25, 1.0
MOST_TOKENS = {"cpu": 512, "cuda": 8192}


@dataclass
class Seen:
    router_call: tuple[tuple[Any, ...], dict[str, Any]]
    router_output: Any = None
    experts_call: tuple[Tensor, ...] = ()
    output: Tensor | None = None


def covers(routers: Routers) -> bool:
    site = routers.sites[0]
    return site.handover == "indices" and site.selector is site.router and site.columns == routers.layout.experts


def require_support(routers: Routers) -> None:
    if not covers(routers):
        raise LesionError(
            'The fast causal estimate does not cover this router. Set `estimate = "exact"` in [families].'
        )


def batch_budget(runner: Runner, room: int) -> int:
    """Tokens in one batch. A power of two, so that a little more free memory moves no estimate."""
    kept_per_token = 2 * len(runner.routers.layers) * footprint(runner.model, runner.routers).work_per_token
    fitting = max(1, min(MOST_TOKENS[runner.device.type], room // kept_per_token))
    return 1 << (fitting.bit_length() - 1)


def attribute(
    runner: Runner, texts: Sequence[Sequence[int]], asked: Attribution, room: int, advance: Advance
) -> Floats:
    layout = runner.routers.layout
    budget = batch_budget(runner, room)
    effects = np.zeros((len(texts), len(layout.layers), layout.experts))
    with ExitStack() as stack:
        for weight in runner.model.parameters():
            stack.callback(weight.requires_grad_, weight.requires_grad)
            weight.requires_grad_(False)
        # The Triton kernels have no backward pass; the processor's path is plain torch.
        stack.enter_context(
            runner.engaged(ExecutionMode(fused=runner.mode.fused and runner.device.type == "cpu"), gradients=True)
        )
        runner.steering.edits = compile_edits([Condition("mask", asked.under, asked.operator)], layout, runner.device)
        for group in batches([len(text) for text in texts], budget, padded=True):
            batch = Batch([Span(tuple(texts[index])) for index in group], False, runner.device)
            effects[group] = _batch_effects(runner, batch, asked)[batch.row_of]
            advance(len(batch.real))
        runner.steering.prove()
    return effects


def _batch_effects(runner: Runner, batch: Batch, asked: Attribution) -> Floats:
    sites = runner.routers.sites
    final, seen = _watched_forward(runner, batch)
    logits = runner.transform(runner.model.get_output_embeddings()(final)[:, : runner.transform.width])
    labels = [batch.targets]
    if not asked.quick:
        stream = torch.Generator(logits.device).manual_seed(0)
        labels += torch.multinomial(logits.detach().softmax(-1), FISHER_SAMPLES, True, generator=stream).T
    watched: list[Any] = [tensor for each in seen for tensor in (each.output, each.experts_call[2])]
    passes = [
        torch.autograd.grad(F.cross_entropy(logits, each, reduction="sum"), watched, retain_graph=not asked.quick)
        for each in labels
    ]
    owners, first = batch.owners.cpu(), batch.offsets.tolist()
    totals = torch.zeros(len(batch.lengths) + 1, len(sites), runner.routers.layout.experts, dtype=torch.float64)
    with torch.no_grad():
        for site in sites:
            by_output, by_gate = (torch.stack([each[2 * site.row + at] for each in passes]).float() for at in (0, 1))
            slopes = _slopes(runner.routers, site, seen[site.row], by_output, by_gate, asked)  # [P, T, E]
            slopes[:, first] = slopes[:, first].where(slopes[:, first].abs().amax(0) <= LARGEST_FIRST_SLOPE, 0)
            totals[:, site.row].index_add_(0, owners, _second_order(slopes, asked).double().cpu())
    return totals[:-1].numpy() / batch.lengths[:, None, None]


def _second_order(slopes: Tensor, asked: Attribution) -> Tensor:
    """[P, T, E] to [T, E]."""
    if not asked.quick:
        return slopes[0] + slopes[1:].square().mean(0) / 2
    # The text's own tokens stand in for tokens drawn from the model. Under a mask that does harm, they surprise it far
    # more, and their squares would drown the slope.
    slope = slopes[0].clamp(-asked.largest_slope, asked.largest_slope)
    return slope + slope.square().clamp(max=LARGEST_SQUARE) / 2


def _watched_forward(runner: Runner, batch: Batch) -> tuple[Tensor, list[Seen]]:
    """The final states of the scored tokens, and what each MoE layer did."""
    seen: dict[int, Seen] = {}

    def on_router(row: int, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
        if row in seen:
            raise LesionError('This model runs a layer twice. Set `estimate = "exact"` in [families].')
        seen[row] = Seen((args, kwargs), output)

    def before_experts(row: int, _: Any, args: tuple[Tensor, ...], kwargs: dict[str, Tensor]) -> None:
        seen[row].experts_call = (*args, *kwargs.values())
        seen[row].experts_call[2].requires_grad_()

    def on_experts(row: int, _: Any, __: Any, output: Tensor) -> Tensor:
        seen[row].output = output
        return output.clone()  # blocks add their shared expert in place

    with ExitStack() as hooks:
        for site in runner.routers.sites:
            experts = site.experts[0]
            hooks.enter_context(site.router.register_forward_hook(partial(on_router, site.row), with_kwargs=True))
            hooks.enter_context(experts.register_forward_pre_hook(partial(before_experts, site.row), with_kwargs=True))
            hooks.enter_context(experts.register_forward_hook(partial(on_experts, site.row)))
        final = runner.stack.whole(batch).flatten(0, 1)[batch.positions]
    return final, [seen[site.row] for site in runner.routers.sites]


def _slopes(routers: Routers, site: Site, seen: Seen, by_output: Tensor, by_gate: Tensor, asked: Attribution) -> Tensor:
    """[P, T, E]: each gradient's product with the change in a token's output when one expert is toggled.

    `by_output` is [P, T, H]. `by_gate` is [P, T, K], which is that product already for the selected experts' outputs.
    """
    hidden, indices, weights = seen.experts_call
    choices = list(_toggled_choices(routers, site, seen, asked))
    needed = torch.zeros(len(hidden), routers.layout.experts, dtype=torch.bool, device=hidden.device)
    for _, chosen, _ in choices:
        needed.scatter_(1, chosen, True)
    tokens, experts = needed.scatter_(1, indices, False).nonzero().T
    passes = len(by_output)
    products = by_output.new_zeros(passes, *needed.shape).scatter_(2, indices.expand(passes, -1, -1), by_gate)
    if len(tokens):
        written = site.experts[0].forward(hidden[tokens], experts[:, None], weights.new_ones(len(tokens), 1)).float()
        products[:, tokens, experts] = torch.stack([(gradient[tokens] * written).sum(-1) for gradient in by_output])

    def product(chosen: Tensor, gates: Tensor) -> Tensor:
        return (products.gather(2, chosen.expand(passes, -1, -1)) * gates.float()).sum(-1, keepdim=True)  # [P, T, 1]

    slopes, before = torch.zeros_like(products), product(indices, weights)
    for toggled, chosen, gates in choices:
        slopes.scatter_(2, toggled.expand(passes, -1, -1), product(chosen, gates) - before)
    return slopes


def _toggled_choices(
    routers: Routers, site: Site, seen: Seen, asked: Attribution
) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """An expert for each token [T, 1], and the token's indices and weights [T, K] once that expert is toggled."""
    _, indices, weights = seen.experts_call
    count, ablated = routers.layout.experts, asked.under.get(site.layer, [])
    at_indices, at_weights = (
        next(
            at
            for at, value in enumerate(seen.router_output)
            if value.shape == like.shape and value.dtype.is_floating_point == like.dtype.is_floating_point
        )
        for like in (indices, weights)
    )
    standing = torch.zeros(count + 1, dtype=torch.bool, device=indices.device)
    standing[ablated] = True
    toggles = [torch.full_like(indices[:, :1], expert) for expert in (ablated if asked.quick else range(count))]
    if asked.quick:
        toggles += indices.split(1, dim=1)
    for toggled in toggles:
        banned = standing ^ (toggled == torch.arange(count + 1, device=indices.device))  # [T, E + 1]
        if asked.operator == "zero":
            yield toggled, indices, seen.router_output[at_weights].masked_fill(banned.gather(1, indices), 0)
            continue
        with Selection(LayerEdit(mask=banned), routers.layout, site.columns):
            rerouted = site.router.forward(*seen.router_call[0], **seen.router_call[1])
        yield toggled, rerouted[at_indices], rerouted[at_weights]
