"""`record`, for a model in the user's own code.

L MoE layers, T real tokens, k experts for each.
"""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn

from lesion.core.errors import LesionError
from lesion.core.experts import Layout
from lesion.core.requests import Floats, Ints
from lesion.routing.guards import hooks_obeyed, in_backward_pass
from lesion.routing.real_tokens import Call, RealTokens, refuse
from lesion.routing.sites import Site, find_routers, first_device
from lesion.routing.steering import Steering
from lesion.routing.tally import Tally
from lesion.routing.wrappers import inner_model, require_no_virtual_tokens

if TYPE_CHECKING:
    import pandas as pd

RECORDING: list[nn.Module] = []
"""The backbone of each model that is being recorded."""
Choices = dict[int, list[tuple[Tensor, Tensor]]]
"""For each MoE layer's row, the experts and weights of every visit in one call, both [batch x positions, k]."""


@dataclass(frozen=True)
class Tokens:
    sequences: Ints
    """[T]"""
    ids: Ints
    """[T]"""
    experts: Ints
    """[L, T, k]"""
    weights: Floats
    """[L, T, k]"""


class Routing:
    """What `record` has seen. `counts` and `mass` are [layer, expert], with rows in the order of `layers`.

    With `tokens=True`, tokens come sequence after sequence, and each one's experts by falling weight.
    """

    def __init__(self, layout: Layout, device: torch.device, tokens: bool) -> None:
        self.layers = list(layout.layers)
        self._layout, self._tally = layout, Tally(1, len(layout.layers), layout.experts, device)
        self._keeps_tokens = tokens
        none, shape = np.empty(0, np.int64), (len(layout.layers), 0, layout.active)
        self._parts = [Tokens(none, none, np.empty(shape, np.int64), np.empty(shape, np.float32))]
        self._sequences = range(0)
        """Those of the latest call's rows."""

    @property
    def counts(self) -> Ints:
        return self._tally.traffic().counts[0].copy()

    @property
    def mass(self) -> Floats:
        return self._tally.traffic().mass[0]

    @property
    def experts(self) -> Ints:
        """[layer, token, k]. -1 where a router spent the slot on doing nothing."""
        return self._tokens().experts

    @property
    def weights(self) -> Floats:
        """[layer, token, k]: what the model multiplies each expert's output by."""
        return self._tokens().weights

    @property
    def token_ids(self) -> Ints:
        """[token]. -1 where embeddings were given."""
        return self._tokens().ids

    def frame(self, tokenizer: Any = None) -> "pd.DataFrame":
        """A row for each token, layer and chosen expert. With a tokenizer, also each token's text."""
        import pandas as pd

        seen = self._tokens()
        tokens = pd.DataFrame({"sequence": seen.sequences})
        tokens["position"], tokens["token_id"] = tokens.groupby("sequence").cumcount(), seen.ids
        if tokenizer is not None:
            texts = {token: tokenizer.decode([token]) for token in np.unique(seen.ids).tolist() if token >= 0}
            tokens["token"] = tokens["token_id"].map(texts)
        layers, count, active = seen.experts.shape
        token, row, rank = np.indices((count, layers, active)).reshape(3, -1)
        return (
            tokens.iloc[token]
            .reset_index(drop=True)
            .assign(
                layer=np.array(self.layers)[row],
                rank=rank,
                expert=seen.experts[row, token, rank],
                weight=seen.weights[row, token, rank],
            )
        )

    def _tokens(self) -> Tokens:
        if not self._keeps_tokens:
            raise LesionError("Single tokens were not kept. Use lesion.record(model, tokens=True).")
        if len(self._parts) > 1:
            sequences = np.concatenate([part.sequences for part in self._parts])
            order = np.argsort(sequences, kind="stable")
            ids = np.concatenate([part.ids for part in self._parts])
            experts = np.concatenate([part.experts for part in self._parts], 1)
            weights = np.concatenate([part.weights for part in self._parts], 1)
            self._parts = [Tokens(sequences[order], ids[order], experts[:, order], weights[:, order])]
        return self._parts[0]

    def _add(self, call: Call, choices: Choices) -> None:
        real = call.real.flatten()
        if any(len(indices) != len(real) for visits in choices.values() for indices, _ in visits):
            refuse("in a call whose layers route other tokens than its inputs", "Record text alone.")
        if self._keeps_tokens:
            self._keep(call, choices)
        for row, visits in choices.items():
            for indices, weights in visits:
                self._tally.add(row, (~real).long(), indices, weights)

    def _keep(self, call: Call, choices: Choices) -> None:
        visits = [choices[row] for row in range(len(self.layers))]
        if any(len(each) != 1 for each in visits):
            raise LesionError("This model's MoE layers do not each route a token once. Record without tokens=True.")
        if not (call.continues and len(call.real) == len(self._sequences)):
            self._sequences = range(self._sequences.stop, self._sequences.stop + len(call.real))
        real = call.real.cpu()
        experts, weights = (
            torch.stack([each[0][part].cpu() for each in visits])[:, real.flatten()] for part in (0, 1)
        )  # [L, T, k]
        weights, order = weights.float().sort(dim=-1, descending=True, stable=True)
        experts = experts.masked_fill(experts == self._layout.experts, -1).gather(-1, order)
        ids = torch.full(real.shape, -1) if call.ids is None else call.ids.cpu().long()
        sequences = np.array(self._sequences)[real.nonzero()[:, 0].numpy()]
        self._parts.append(Tokens(sequences, ids[real].numpy(), experts.numpy(), weights.numpy()))


class _Recorder:
    """A call is counted when its last layer has run, so one that fails leaves nothing."""

    def __init__(self, routing: Routing, real_tokens: RealTokens) -> None:
        self.routing, self.real_tokens = routing, real_tokens
        self.call: Call | None = None
        self.entered_at = 0
        """The depth of the module that the user called: inner ones may get its mask in another form."""
        self.choices: Choices = defaultdict(list)

    def enter(self, depth: int, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if in_backward_pass() or (self.call and depth > self.entered_at):
            return
        self.call = None
        self.call, self.entered_at = self.real_tokens.of(module, args, kwargs), depth
        self.choices = defaultdict(list)

    def listen(self, site: Site, indices: Tensor, weights: Tensor) -> None:
        if in_backward_pass():
            return
        if self.call is None:
            refuse("in layers that are called on their own", "Call the model, as in `model(**inputs)`.")
        self.choices[site.row].append((indices, weights.detach()))

    def commit(self, *_: Any) -> None:
        if self.call:
            self.routing._add(self.call, self.choices)
        self.choices = defaultdict(list)

    def leave(self, depth: int, *_: Any) -> None:
        if depth == self.entered_at:
            self.call = None


@contextmanager
def record(model: Any, tokens: bool = False) -> Iterator[Routing]:
    """Count, for each MoE layer and expert, the real tokens routed to it and their gate mass.

    With `tokens=True`, also keep every real token's experts and weights.
    """
    inner = inner_model(model)
    require_no_virtual_tokens(model, "record")
    routers, real_tokens = find_routers(inner), RealTokens(inner)
    routing, steering = Routing(routers.layout, first_device(inner), tokens), Steering(routers)
    recorder = _Recorder(routing, real_tokens)
    steering.listener = recorder.listen
    with ExitStack() as stack:
        for context in (hooks_obeyed(inner, routers), steering.attached(), real_tokens.following_generation()):
            stack.enter_context(context)
        stack.enter_context(routers.backbone.register_forward_hook(recorder.commit))
        path = routers.layers_path.split(".")
        for depth in range(len(path)):
            module = inner.get_submodule(".".join(path[:depth]))
            stack.enter_context(module.register_forward_pre_hook(partial(recorder.enter, depth), with_kwargs=True))
            stack.enter_context(module.register_forward_hook(partial(recorder.leave, depth), always_call=True))
        RECORDING.append(routers.backbone)
        stack.callback(RECORDING.remove, routers.backbone)
        yield routing
