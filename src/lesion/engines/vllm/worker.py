"""Runs inside every vLLM worker. A mask set in the driver alone would do nothing."""

from collections import Counter
from functools import partial
from math import inf
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe.router.fused_moe_router import FusedMoERouter
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner

from lesion.core.conditions import Condition
from lesion.core.experts import Layout, from_json
from lesion.routing.edits import Edits, compile_edits
from lesion.routing.sites import LAYER_PATH
from lesion.routing.steering import UNTOUCHED, count_violations, drop_outputs
from lesion.routing.tally import Tally

# Monolithic kernels route inside the kernel, out of reach. vLLM imports this module before it loads the model.
FusedMoERouter.supports_monolithic_kernels = False


class Hooks:
    def __init__(self, model: Any, layout: Layout) -> None:
        self.layout, self.device = layout, next(model.parameters()).device
        self.runners: dict[int, Any] = {}
        self.biases: dict[int, Tensor] = {}
        self.edits: Edits = {}
        self.condition = ""
        self.slots: dict[int, Any] = Counter()
        self.violations: list[Tensor] = []
        self.tally: Tally | None = None
        self.chosen: dict[int, Tensor] = {}
        for runner in model.modules():
            place = isinstance(runner, MoERunner) and LAYER_PATH.match(runner.layer_name)
            if place and int(place[2]) in layout.layers and not runner.is_monolithic:
                layer, router = int(place[2]), runner.router
                self.runners[layer] = runner
                router._compute_routing = partial(self._route, layer, router._compute_routing)
                runner.register_forward_hook(partial(self._measure, layer))
                if getattr(router, "e_score_correction_bias", None) is not None:
                    self.biases[layer] = router.e_score_correction_bias.detach().clone()

    def begin(self, condition: Condition, observe: bool) -> None:
        self.condition, self.edits = condition.name, compile_edits([condition], self.layout, self.device)
        self.slots, self.violations = Counter(), []
        self.tally = Tally(1, len(self.layout.layers), self.layout.experts, self.device) if observe else None
        for layer, original in self.biases.items():
            # A masked score of 0 plus its bias would still win a slot, and count for its group.
            bias, mask = self.runners[layer].router.e_score_correction_bias.data, self.edits.get(layer, UNTOUCHED).mask
            bias.copy_(
                original if mask is None else original.masked_fill(mask[0, :-1], torch.finfo(bias.dtype).min / 4)
            )

    def masked_logits(self, layer: int, logits: Tensor) -> Tensor:
        mask = self.edits.get(layer, UNTOUCHED).mask
        # A model that has routed already passes its k weights here. The leak is counted, and stops the run.
        if mask is None or logits.shape[-1] != self.layout.experts:
            return logits
        return logits.masked_fill(mask[:, :-1], -inf)

    def _route(
        self, layer: int, original: Any, hidden_states: Tensor, router_logits: Tensor, *args: Any, **kwargs: Any
    ) -> Any:
        weights, ids = original(hidden_states, self.masked_logits(layer, router_logits), *args, **kwargs)
        edit, indices = self.edits.get(layer, UNTOUCHED), ids.long()
        indices = indices.masked_fill(
            (indices < 0) | (indices > self.layout.experts), self.layout.experts
        )  # padding rows
        self.slots[layer] += (indices < self.layout.experts).sum()
        if (violations := count_violations(edit, indices)) is not None:
            self.violations.append(violations)
        if self.tally:
            self.chosen[layer] = indices
            self.tally.add(self.layout.layers.index(layer), indices.new_zeros(len(indices)), indices, weights)
        dropped = drop_outputs(edit, indices, weights)
        return (weights if dropped is None else dropped), ids

    def _measure(self, layer: int, _: Any, __: Any, output: Tensor) -> None:
        if self.tally and (indices := self.chosen.pop(layer, None)) is not None:
            sizes = output.float().norm(dim=-1).reshape(-1, 1)
            self.tally.add_sizes(self.layout.layers.index(layer), indices.new_zeros(len(indices)), indices, sizes)


class Extension:
    """Mixed into vLLM's worker class. Only plain values cross between processes."""

    hooks_class = Hooks
    _lesion: Hooks

    def lesion_install(self, layout: dict[str, Any]) -> list[int]:
        self._lesion = self.hooks_class(self.get_model(), Layout(**layout))  # type: ignore[attr-defined]
        return sorted(self._lesion.runners)

    def lesion_begin(self, name: str, experts: dict[str, list[int]], operator: Any, observe: bool) -> None:
        with torch.inference_mode():
            self._lesion.begin(Condition(name, from_json(experts), operator), observe)

    def lesion_report(self) -> dict[str, Any]:
        hooks = self._lesion
        seen = vars(hooks.tally.traffic()) if hooks.tally else {}
        return {
            "condition": hooks.condition,
            "slots": [[layer, int(hooks.slots[layer])] for layer in sorted(hooks.runners)],
            "violations": int(sum(hooks.violations)),
            "traffic": {name: seen[name].tolist() for name in ("counts", "mass", "peak") if name in seen},
        }
