"""The loss's gradients at each MoE layer, with what the layer did.

T tokens, N scored tokens, K experts a token, H hidden size, P gradient passes.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lesion.core.errors import LesionError
from lesion.engines.hf.batch import Batch
from lesion.engines.hf.runner import Runner
from lesion.routing.sites import Site

LOGIT_ROWS = 512


@dataclass
class Seen:
    site: Site
    router_call: tuple[tuple[Any, ...], dict[str, Any]]
    router_output: Any
    experts_call: tuple[Tensor, ...] = ()
    output: Tensor | None = None

    @property
    def watched(self) -> list[Tensor]:
        assert self.output is not None
        return [self.output, self.experts_call[2]]


@dataclass(frozen=True)
class LayerGradients:
    seen: Seen
    by_output: Tensor
    """[P, T, H]"""
    by_gate: Tensor
    """[P, T, K]"""


def in_one_graph(runner: Runner, batch: Batch, samples: int) -> Iterator[LayerGradients]:
    """The first pass is for the text's own tokens, and `samples` more for tokens drawn from the model."""
    with _watching(runner.routers.sites) as seen:
        final = runner.stack.whole(batch)
    upstream = _from_loss(runner, batch, final, samples)
    yield from _at(seen, _backward(final, upstream, [tensor for each in seen for tensor in each.watched]))


def layer_by_layer(runner: Runner, batch: Batch, samples: int) -> Iterator[LayerGradients]:
    """The same, holding one layer's graph at a time, for the price of a second forward pass."""
    stack, sites = runner.stack, runner.routers.sites
    with torch.no_grad():
        first, calls = stack.enter(batch)
        states = [first]
        for layer in range(len(calls)):
            states.append(stack.step(layer, states[-1].clone(), calls))  # some layers write into their input
    last = states.pop().requires_grad_()
    final = stack.leave(batch, last.clone())
    (upstream,) = _backward(final, _from_loss(runner, batch, final, samples), [last])
    for layer in reversed(range(sites[0].layer, len(calls))):
        hidden = states.pop().detach().requires_grad_()
        with _watching([site for site in sites if site.layer == layer]) as seen:
            output = stack.step(layer, hidden.clone(), calls)
        upstream, *found = _backward(output, upstream, [hidden, *(tensor for each in seen for tensor in each.watched)])
        yield from _at(seen, found)


def _from_loss(runner: Runner, batch: Batch, final: Tensor, samples: int) -> Tensor:
    """[P, *final.shape], from a few rows of logits at a time."""
    head, transform = runner.model.get_output_embeddings(), runner.transform
    stream = torch.Generator(final.device).manual_seed(0)
    states = final.detach().flatten(0, 1)
    found = states.new_zeros(1 + samples, *states.shape)
    for positions, targets in zip(batch.positions.split(LOGIT_ROWS), batch.targets.split(LOGIT_ROWS), strict=True):
        rows = states[positions].requires_grad_()
        logits, labels = transform(head(rows)[:, : transform.width]), [targets]
        if samples:
            labels += torch.multinomial(logits.detach().softmax(-1), samples, True, generator=stream).T
        for into, each in zip(found, labels, strict=True):
            loss = F.cross_entropy(logits, each, reduction="sum")
            into.index_add_(0, positions, torch.autograd.grad(loss, rows, retain_graph=True)[0])
    return found.unflatten(1, final.shape[:2])


def _backward(output: Tensor, upstream: Tensor, inputs: Sequence[Tensor]) -> list[Tensor]:
    """For each input, [P, *its shape]."""
    passes = [torch.autograd.grad(output, inputs, each, retain_graph=len(upstream) > 1) for each in upstream]
    return [torch.stack(each) for each in zip(*passes, strict=True)]


def _at(seen: Sequence[Seen], found: Sequence[Tensor]) -> Iterator[LayerGradients]:
    for each, by_output, by_gate in zip(seen, found[::2], found[1::2], strict=True):
        yield LayerGradients(each, by_output.float(), by_gate.float())


@contextmanager
def _watching(sites: Sequence[Site]) -> Iterator[list[Seen]]:
    seen: list[Seen] = []

    def on_router(site: Site, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
        if any(each.site is site for each in seen):
            raise LesionError('This model runs a layer twice. Set `estimate = "exact"` in [families].')
        seen.append(Seen(site, (args, kwargs), output))

    def before_experts(_: Any, args: tuple[Tensor, ...], kwargs: dict[str, Tensor]) -> None:
        seen[-1].experts_call = (*args, *kwargs.values())
        seen[-1].experts_call[2].requires_grad_()

    def on_experts(_: Any, __: Any, output: Tensor) -> Tensor:
        seen[-1].output = output
        return output.clone()  # blocks add their shared expert in place

    with ExitStack() as hooks:
        for site in sites:
            hooks.enter_context(site.router.register_forward_hook(partial(on_router, site), with_kwargs=True))
            hooks.enter_context(site.experts[0].register_forward_pre_hook(before_experts, with_kwargs=True))
            hooks.enter_context(site.experts[0].register_forward_hook(on_experts))
        yield seen
