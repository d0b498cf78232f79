"""`mask`, `inject` and `record`, for a model in the user's own code."""

import inspect
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal
from weakref import WeakSet

import torch
from torch import Tensor, nn

from lesion.core.conditions import Condition, Operator
from lesion.core.errors import LesionError
from lesion.core.family_file import read_family
from lesion.core.requests import Floats, Ints
from lesion.routing.edits import compile_edits
from lesion.routing.sites import Routers, Site, find_routers
from lesion.routing.steering import Steering
from lesion.routing.tally import Tally

RECORDING: WeakSet[nn.Module] = WeakSet()


def condition_for(routers: Routers, experts: Any, operator: Operator, strength: float = 0.0) -> Condition:
    if isinstance(experts, str | os.PathLike):
        experts = read_family(experts, routers.layout)
    return Condition("these experts", routers.layout.resolve(experts), operator, strength).checked(routers.layout)


def ablation(operator: str) -> Literal["mask", "zero"]:
    if operator not in ("mask", "zero"):
        raise LesionError(f"Unknown operator {operator!r}. Use 'mask' or 'zero'.")
    return "mask" if operator == "mask" else "zero"


@contextmanager
def mask(model: nn.Module, experts: Any, operator: str = "mask") -> Iterator[None]:
    """Inside the block, these experts are never selected; `forward` and `generate` both obey.

    `experts` is `{layer: [expert, ...]}`, one list for every MoE layer, or the path of an exported family.
    With `operator="zero"`, routing is unchanged and the experts' output is dropped.
    """
    with _steered(model, experts, ablation(operator)):
        yield


@contextmanager
def inject(model: nn.Module, experts: Any, strength: float | None = None) -> Iterator[None]:
    """Inside the block, these experts are always selected, with the weight that the model gives them.

    With `strength`, they are only favoured: ranked higher by that many standard deviations of the token's scores.
    """
    if strength is not None and not math.isfinite(strength):
        raise LesionError("strength must be a finite number. Leave it out to force the experts on.")
    with _steered(model, experts, "inject" if strength is None else "favour", strength or 0.0):
        yield


@contextmanager
def _steered(model: nn.Module, experts: Any, operator: Operator, strength: float = 0.0) -> Iterator[None]:
    routers = find_routers(model)
    condition = condition_for(routers, experts, operator, strength)
    steering = Steering(routers, compile_edits([condition], routers.layout, _device(model)))
    with steering.attached(), routers.backbone.register_forward_hook(lambda *_: steering.prove()):
        yield
        steering.prove()


class Routing:
    """What `record` has seen. `counts` and `mass` are [layer, expert], with rows in the order of `layers`."""

    def __init__(self, model: nn.Module, routers: Routers) -> None:
        self.layers = list(routers.layout.layers)
        self._tally = Tally(1, len(self.layers), routers.layout.experts, _device(model))
        self._attention_mask: Tensor | None = None
        self._input_ids: Tensor | None = None
        settings = getattr(model, "generation_config", None)
        endings = [getattr(settings, name, None) for name in ("pad_token_id", "eos_token_id")]
        self._endings = [token for ids in endings if ids is not None for token in torch.tensor(ids).flatten().tolist()]
        self._decoding = False

    @property
    def counts(self) -> Ints:
        return self._tally.traffic().counts[0].copy()

    @property
    def mass(self) -> Floats:
        return self._tally.traffic().mass[0]

    def _note_inputs(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        given = dict(zip(inspect.signature(module.forward).parameters, args, strict=False)) | kwargs
        attention_mask = given.get("attention_mask")
        if isinstance(attention_mask, Tensor) and attention_mask.ndim == 2:
            self._attention_mask = attention_mask
        if (ids := given.get("input_ids")) is not None:
            cache = given.get("cache", given.get("past_key_values"))
            self._input_ids = ids
            self._decoding = ids.shape[1] == 1 and cache is not None and cache.get_seq_length() > 0

    def _forget_inputs(self, *_: Any) -> None:
        self._attention_mask, self._input_ids, self._decoding = None, None, False

    def _add(self, site: Site, indices: Tensor, weights: Tensor) -> None:
        skipped = torch.zeros(len(indices), dtype=torch.bool, device=indices.device)
        if self._attention_mask is not None:
            skipped = self._attention_mask[:, -(len(indices) // len(self._attention_mask)) :].flatten() == 0
        if self._decoding and self._input_ids is not None and len(self._input_ids) > 1:
            # `generate` keeps feeding rows that have ended until the last one has.
            skipped = skipped | torch.isin(self._input_ids.flatten(), self._input_ids.new_tensor(self._endings))
        self._tally.add(site.row, skipped.long(), indices, weights)


@contextmanager
def record(model: nn.Module) -> Iterator[Routing]:
    """Count, for each MoE layer and expert, the real tokens routed to it and their gate mass."""
    routers = find_routers(model)
    routing, steering = Routing(model, routers), Steering(routers)
    steering.listener = routing._add
    RECORDING.add(model)
    try:
        with (
            steering.attached(),
            model.register_forward_pre_hook(routing._note_inputs, with_kwargs=True),
            routers.backbone.register_forward_pre_hook(routing._note_inputs, with_kwargs=True),
            routers.backbone.register_forward_hook(routing._forget_inputs, always_call=True),
        ):
            yield routing
    finally:
        RECORDING.discard(model)


def _device(model: nn.Module) -> torch.device:
    return next((weight.device for weight in model.parameters() if not weight.is_meta), torch.device("cpu"))
