"""Watch single tokens while an engine does its usual work: where they are routed, and what some experts write.

L MoE layers, T tokens, k experts for each, H hidden size.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor, nn

from lesion.core.conditions import Condition
from lesion.core.experts import ExpertSet
from lesion.core.requests import Floats, Ints, Span
from lesion.core.routed import Routed
from lesion.engines.hf.batch import Batch
from lesion.engines.hf.engine import TransformersEngine
from lesion.engines.hf.runner import Runner
from lesion.engines.protocol import Engine
from lesion.routing.edits import compile_edits
from lesion.routing.handover import tap
from lesion.routing.sites import Site

Text = tuple[int, ...]


@dataclass
class Heard:
    """Filled in when the work is over. Each is None where the engine or the model does not show it."""

    routed: Routed | None = None
    written: Floats | None = None
    """[H]: the sum of what the writers added to each token's hidden state, relative to their layer's output."""


@dataclass
class _Places:
    """Where one batch holds the wanted tokens, and where they belong among T."""

    sources: Tensor
    targets: Ints
    rows: set[int] = field(default_factory=set)


@contextmanager
def listening(engine: Engine, texts: Sequence[Text], writers: ExpertSet | None = None) -> Iterator[Heard]:
    """The work must feed these texts whole, under one condition: the baseline, if there are `writers`."""
    heard = Heard()
    if not isinstance(engine, TransformersEngine):
        yield heard
        return
    runner = engine.runner
    listener, outputs = _Listener(runner, texts), _Outputs(runner, writers or {})
    with ExitStack() as hooks:
        for site in runner.routers.sites:
            hooks.enter_context(tap(site, runner.routers.layout, partial(listener.hear, site, outputs)))
            if site.layer in outputs.writers:
                # A layer that shares state with others cannot be run twice, but its block of experts can.
                module = site.decoder_layer if runner.mode.layerwise else site.block
                hooks.enter_context(module.register_forward_pre_hook(outputs.keep_input, with_kwargs=True))
                hooks.enter_context(module.register_forward_hook(partial(outputs.compare, site)))
        yield heard
    heard.routed, heard.written = listener.routed(), outputs.total()


class _Listener:
    def __init__(self, runner: Runner, texts: Sequence[Text]) -> None:
        self.runner, self.texts = runner, texts
        distinct, layout = list(dict.fromkeys(texts)), runner.routers.layout
        *starts, tokens = accumulate(map(len, distinct), initial=0)
        self.start_of = dict(zip(distinct, starts, strict=True))
        shape = (len(layout.layers), tokens, layout.active)
        self.experts, self.weights = np.full(shape, -1, np.int16), np.zeros(shape, np.float32)
        self.places: WeakKeyDictionary[Batch, _Places] = WeakKeyDictionary()
        self.routes_twice = False

    def hear(self, site: Site, outputs: "_Outputs", indices: Tensor, weights: Tensor) -> None:
        if outputs.repeating:
            return
        places = self._places(_batch(self.runner))
        self.routes_twice |= site.row in places.rows
        places.rows.add(site.row)
        if len(places.targets):
            sources = places.sources.to(indices.device)
            self.experts[site.row, places.targets] = indices[sources].cpu().numpy()
            self.weights[site.row, places.targets] = weights[sources].float().cpu().numpy()

    def routed(self) -> Routed | None:
        if self.routes_twice or (self.experts < 0).any():
            return None
        if len(self.start_of) == len(self.texts):
            return Routed(self.experts, self.weights)
        tokens = np.concatenate([self.start_of[text] + np.arange(len(text)) for text in self.texts])
        return Routed(self.experts[:, tokens], self.weights[:, tokens])

    def _places(self, batch: Batch) -> _Places:
        if batch not in self.places:
            sources: list[int] = []
            targets: list[int] = []
            for span, row in zip(batch.spans, batch.row_of, strict=True):
                if (start := self.start_of.get(text := span.tokens[:-1])) is not None:
                    sources += range(batch.offsets[row], batch.offsets[row] + len(text))
                    targets += range(start, start + len(text))
            self.places[batch] = _Places(torch.tensor(sources, device=batch.device), np.array(targets, int))
        return self.places[batch]


class _Outputs:
    """What experts write is what a layer's output loses without them. That holds whatever follows them in the layer."""

    def __init__(self, runner: Runner, writers: ExpertSet) -> None:
        self.runner, self.writers = runner, writers
        self.silenced = compile_edits([Condition("silenced", writers, "zero")], runner.routers.layout, runner.device)
        self.call: tuple[list[Any], dict[str, Any]] = ([], {})
        self.sums: dict[tuple[Span, int], Tensor] = {}
        """By a batch's first span and the layer, since a batch that ran out of memory is run again."""
        self.repeating = False

    def keep_input(self, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        # Some layers write into their input.
        self.call = ([each.clone() for each in args[:1]] + list(args[1:]), kwargs)

    def compare(self, site: Site, module: nn.Module, _: Any, output: Any) -> None:
        steering, batch = self.runner.steering, _batch(self.runner)
        edits, slots = steering.edits, steering.slots[site.layer]
        steering.edits, self.repeating = self.silenced, True
        try:
            silent = module.forward(*self.call[0], **self.call[1])
        finally:
            steering.edits, steering.slots[site.layer], self.repeating = edits, slots, False
        whole, without = (
            (each[0] if isinstance(each, tuple) else each).reshape(batch.tokens, -1)[batch.real].float()  # [T, H]
            for each in (output, silent)
        )
        # The last norm divides by the state's size. Without that, one attention sink would outweigh all other tokens.
        relative = (whole - without) / whole.norm(dim=-1, keepdim=True).clamp(min=1e-30)
        self.sums[batch.spans[0], site.layer] = relative.sum(0).cpu()

    def total(self) -> Floats | None:
        return torch.stack(list(self.sums.values())).sum(0).numpy() if self.sums else None


def _batch(runner: Runner) -> Batch:
    assert runner.current
    return runner.current.batch


def logit_lens(engine: Engine, direction: Floats) -> Floats | None:
    """[vocabulary]: what a direction of the hidden state adds to each logit, up to a positive factor.

    None for a model that has several hidden states a token, or no plain norm before its output layer.
    """
    assert isinstance(engine, TransformersEngine)
    runner = engine.runner
    head, width = runner.model.get_output_embeddings(), runner.model.get_input_embeddings().weight.shape[1]
    norms = [
        module
        for module in runner.routers.backbone.children()
        if "Norm" in type(module).__name__ and all(len(weight) == width for weight in module.parameters())
    ]
    if not norms or len(direction) != width:
        return None
    unit = torch.from_numpy(direction / np.sqrt(np.mean(direction**2)).clip(min=1e-30)).to(runner.device, runner.dtype)
    with torch.no_grad():
        along, against = head(norms[-1](torch.stack([unit, -unit])[None]))[0].float().cpu()
    return (along - against)[: runner.transform.width].numpy()  # biases cancel
