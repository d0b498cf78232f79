"""Estimate every expert's ablation effect from a few gradient passes.

A masked expert is replaced by the runner-up, so the router is asked again without each expert, and the change d in the
layer's output is priced to second order: g.d + (d'Fd) / 2, with g the loss gradient and F its Fisher information.

A text's first token counts only where its change is small. Models build their attention sink there, with outputs so
large that no such expansion holds, and the error repeats in every text.

T tokens, E experts, K experts a token, H hidden size, P gradient passes.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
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
from lesion.engines.hf.gradients import LayerGradients, Seen, in_one_graph, layer_by_layer
from lesion.engines.hf.memory import footprint
from lesion.engines.hf.plan import ExecutionMode
from lesion.engines.hf.runner import Runner
from lesion.engines.protocol import Advance
from lesion.routing.edits import LayerEdit, compile_edits
from lesion.routing.selection import Selection
from lesion.routing.sites import Routers, Site

FISHER_SAMPLES, TOGGLES_AT_ONCE = 4, 12
LARGEST_FIRST_SLOPE, LARGEST_SQUARE = 0.25, 1.0
MOST_TOKENS = {"cpu": 512, "cuda": 16384}
WORK_IN_A_LAYER = 4
"""Times that of a plain forward pass: its graph, its gradients and the runners-up."""


def covers(routers: Routers) -> bool:
    site = routers.sites[0]
    return site.handover == "indices" and site.selector is site.router and site.columns == routers.layout.experts


def require_support(routers: Routers) -> None:
    if not covers(routers):
        raise LesionError(
            'The fast causal estimate does not cover this router. Set `estimate = "exact"` in [families].'
        )


def _fits_in_one_graph(runner: Runner, room: int) -> int:
    return room // (2 * len(runner.routers.layers) * footprint(runner.model, runner.routers).work_per_token)


def batch_budget(runner: Runner, room: int) -> int:
    """Tokens in one batch. A power of two, so that a little more free memory moves no estimate."""
    fitting, sizes = _fits_in_one_graph(runner, room), footprint(runner.model, runner.routers)
    if runner.mode.layerwise:
        held = WORK_IN_A_LAYER * sizes.work_per_token + len(runner.routers.layers) * sizes.state_per_token
        fitting = max(fitting, room // 2 // held)  # the other half is for the logits
    fitting = max(1, min(MOST_TOKENS[runner.device.type], fitting))
    return 1 << (fitting.bit_length() - 1)


def attribute(
    runner: Runner, texts: Sequence[Sequence[int]], asked: Attribution, room: int, advance: Advance
) -> Floats:
    layout = runner.routers.layout
    budget, samples = batch_budget(runner, room), 0 if asked.quick else FISHER_SAMPLES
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
            too_large = runner.mode.layerwise and batch.tokens > _fits_in_one_graph(runner, room)
            layers = (layer_by_layer if too_large else in_one_graph)(runner, batch, samples)
            effects[group] = _batch_effects(runner, batch, layers, asked)[batch.row_of]
            advance(len(batch.real))
        runner.steering.prove()
    return effects


def _batch_effects(runner: Runner, batch: Batch, layers: Iterator[LayerGradients], asked: Attribution) -> Floats:
    layout, first = runner.routers.layout, torch.from_numpy(batch.offsets).to(runner.device)
    real = (batch.owners < len(batch.lengths)).view(*batch.shape, 1)
    totals = torch.zeros(len(batch.lengths), len(layout.layers), layout.experts, device=runner.device)
    for each in layers:
        with torch.no_grad():
            slopes = _slopes(runner.routers, each, asked)  # [P, T, E]
            slopes[:, first] = slopes[:, first].where(slopes[:, first].abs().amax(0) <= LARGEST_FIRST_SLOPE, 0)
            totals[:, each.seen.site.row] = _second_order(slopes, asked).unflatten(0, batch.shape).where(real, 0).sum(1)
    return totals.cpu().numpy() / batch.lengths[:, None, None]


def _second_order(slopes: Tensor, asked: Attribution) -> Tensor:
    """[P, T, E] to [T, E]."""
    if not asked.quick:
        return slopes[0] + slopes[1:].square().mean(0) / 2
    # The text's own tokens stand in for tokens drawn from the model. Under a mask that does harm, they surprise it far
    # more, and their squares would drown the slope.
    slope = slopes[0].clamp(-asked.largest_slope, asked.largest_slope)
    return slope + slope.square().clamp(max=LARGEST_SQUARE) / 2


def _slopes(routers: Routers, found: LayerGradients, asked: Attribution) -> Tensor:
    """[P, T, E]: each gradient's product with the change in a token's output when one expert is toggled.

    The gradient in a gate is that product already for the selected expert's output.
    """
    seen, site, by_output, by_gate = found.seen, found.seen.site, found.by_output, found.by_gate
    hidden, indices, weights = seen.experts_call
    choices = list(_toggled_choices(routers, site, seen, asked))
    needed = torch.zeros(len(hidden), routers.layout.experts, dtype=torch.bool, device=hidden.device)
    for _, chosen, _ in choices:
        needed.scatter_(1, chosen.flatten(1), True)
    tokens, experts = needed.scatter_(1, indices, False).nonzero().T
    passes = len(by_output)
    products = by_output.new_zeros(passes, *needed.shape).scatter_(2, indices.expand(passes, -1, -1), by_gate)
    if len(tokens):
        written = site.experts[0].forward(hidden[tokens], experts[:, None], weights.new_ones(len(tokens), 1)).float()
        products[:, tokens, experts] = torch.stack([(gradient[tokens] * written).sum(-1) for gradient in by_output])

    def product(chosen: Tensor, gates: Tensor) -> Tensor:
        picked = products.gather(2, chosen.flatten(1).expand(passes, -1, -1))
        return (picked.unflatten(2, chosen.shape[1:]) * gates.float()).sum(-1)  # [P, T, 1 + G]

    slopes = torch.zeros_like(products)
    for toggled, chosen, gates in choices:
        after = product(chosen, gates)
        slopes.scatter_(2, toggled.expand(passes, -1, -1), after[..., 1:] - after[..., :1])
    return slopes


def _toggled_choices(
    routers: Routers, site: Site, seen: Seen, asked: Attribution
) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """G experts for each token [T, G], and the token's indices and weights [T, 1 + G, K] once one of them is toggled.

    The first choice is with none toggled. It comes from the same call of the router, and so is rounded as they are.
    """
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
    numbers = torch.arange(count + 1, device=indices.device)  # the last is no expert
    members = numbers.new_tensor(ablated)
    toggles = (members if asked.quick else numbers[:-1]).expand(len(indices), -1)
    standing, (args, kwargs) = (numbers[:, None] == members).any(1), seen.router_call
    for toggled in (torch.cat([toggles, indices], 1) if asked.quick else toggles).split(TOGGLES_AT_ONCE, 1):
        banned = standing ^ (F.pad(toggled, (1, 0), value=-1).T[..., None] == numbers)  # [1 + G, T, E + 1]
        copies = len(banned)
        if asked.operator == "zero":
            chosen = indices.expand(copies, -1, -1)
            gates = seen.router_output[at_weights].masked_fill(banned.gather(2, chosen), 0)
        else:
            repeat = partial(_repeated, copies)
            with Selection(LayerEdit(mask=banned.flatten(0, 1)), routers.layout, site.columns):
                rerouted = site.router.forward(*map(repeat, args), **{key: repeat(kwargs[key]) for key in kwargs})
            chosen, gates = (rerouted[at].unflatten(0, (copies, -1)) for at in (at_indices, at_weights))
        yield toggled, chosen.transpose(0, 1), gates.transpose(0, 1)


def _repeated(copies: int, given: Any) -> Any:
    """What a router takes for each token, so many times over. A bias for each expert has one dimension."""
    return torch.cat([given] * copies) if isinstance(given, Tensor) and given.ndim > 1 else given
