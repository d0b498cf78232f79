"""`mask` and `inject`, for a model in the user's own code."""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal

from torch import nn

from lesion.core.conditions import Condition, Operator
from lesion.core.errors import LesionError
from lesion.core.experts import from_pairs, pairs
from lesion.core.family_file import read_family
from lesion.routing.edits import compile_edits
from lesion.routing.guards import both_passes_inside, hooks_obeyed, saving_refused
from lesion.routing.sites import Routers, find_routers, first_device
from lesion.routing.steering import Steering
from lesion.routing.wrappers import inner_model

_open_blocks: list[tuple[nn.Module, Condition]] = []


def condition_for(routers: Routers, experts: Any, operator: Operator, strength: float = 0.0) -> Condition:
    """Checked together with the blocks that are already open on this model, since they add up."""
    if isinstance(experts, str | os.PathLike):
        experts = read_family(experts, routers.layout)
    own = Condition("these experts", routers.layout.resolve(experts), operator, strength).checked(routers.layout)
    around = [condition for backbone, condition in _open_blocks if backbone is routers.backbone]
    masked, forced = (
        {pair for condition in (own, *around) if condition.operator == kind for pair in pairs(condition.experts)}
        for kind in ("mask", "inject")
    )
    if masked & forced:
        layer, expert = min(masked & forced)
        raise LesionError(f"Expert {expert} of layer {layer} would be both masked and injected. Leave it out of one.")
    name = "these experts and those of the enclosing blocks"
    Condition(name, from_pairs(masked), "mask").checked(routers.layout)
    Condition(name, from_pairs(forced), "inject").checked(routers.layout)
    return own


def ablation(operator: str) -> Literal["mask", "zero"]:
    if operator not in ("mask", "zero"):
        raise LesionError(f"Unknown operator {operator!r}. Use 'mask' or 'zero'.")
    return "mask" if operator == "mask" else "zero"


@contextmanager
def mask(model: Any, experts: Any, operator: str = "mask") -> Iterator[None]:
    """Inside the block, these experts are never selected; `forward` and `generate` both obey.

    `experts` is `{layer: [expert, ...]}`, one list for every MoE layer, or the path of an exported family.
    With `operator="zero"`, routing is unchanged and the experts' output is dropped.
    """
    with _steered(model, experts, ablation(operator)):
        yield


@contextmanager
def inject(model: Any, experts: Any, strength: float | None = None) -> Iterator[None]:
    """Inside the block, these experts are always selected, with the weight that the model gives them.

    With `strength`, they are only favoured: ranked higher by that many standard deviations of the token's scores.
    """
    if strength is not None and not math.isfinite(strength):
        raise LesionError("strength must be a finite number. Leave it out to force the experts on.")
    with _steered(model, experts, "inject" if strength is None else "favour", strength or 0.0):
        yield


@contextmanager
def _steered(model: Any, experts: Any, operator: Operator, strength: float = 0.0) -> Iterator[None]:
    inner = inner_model(model)
    routers = find_routers(inner)
    condition = condition_for(routers, experts, operator, strength)
    steering = Steering(routers, compile_edits([condition], routers.layout, first_device(inner)))
    with (
        hooks_obeyed(inner, routers),
        saving_refused(inner),
        both_passes_inside(routers),
        steering.attached(),
        routers.backbone.register_forward_hook(lambda *_: steering.prove()),
    ):
        _open_blocks.append((routers.backbone, condition))
        try:
            yield
        finally:
            _open_blocks.remove((routers.backbone, condition))
        steering.prove()
