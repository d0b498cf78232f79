"""Find the transformers model inside whatever a user has wrapped it in."""

from collections.abc import Hashable
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from lesion.core.errors import LesionError

NEEDS_ITS_WRAPPER = ("XLORA", "POLY")
"""PEFT methods that are fed by PeftModel's own forward pass."""


def as_module(model: Any) -> nn.Module:
    """A pipeline, a Trainer and an evaluation harness each hold their model as `model`."""
    module = model if isinstance(model, nn.Module) else getattr(model, "model", None)
    if not isinstance(module, nn.Module):
        raise LesionError(f"Expected a loaded transformers model, got {type(model).__name__}. Use from_pretrained.")
    return module


def inner_model(model: Any) -> Any:
    """The outermost transformers model within."""
    module = as_module(model)
    if any(isinstance(each, nn.DataParallel) and len(each.device_ids) > 1 for each in module.modules()):
        raise LesionError(
            "DataParallel runs copies of the model in several threads, which lesion cannot follow. Pass and call "
            "`model.module`, or use DistributedDataParallel."
        )
    found = _models_within(module)
    if len(found) > 1:
        raise LesionError(
            f"{type(module).__name__} holds {len(found)} transformers models. Pass the one that is meant."
        )
    return found[0] if found else module


def _models_within(module: nn.Module) -> list[nn.Module]:
    if isinstance(module, PreTrainedModel):
        return [module]
    return list(dict.fromkeys(found for child in module.children() for found in _models_within(child)))


def language_model(model: Any) -> Any:
    """The inner model, if calling it is the same as calling what the user gave."""
    module, inner = as_module(model), inner_model(model)
    require_no_virtual_tokens(module, "nll")
    for adapter in _adapters(module):
        if adapter.peft_type in NEEDS_ITS_WRAPPER or getattr(adapter, "alora_invocation_tokens", None):
            raise LesionError(
                "This PEFT adapter is switched or mixed for each input, which lesion.nll does not do. Call the model "
                "yourself inside lesion.mask."
            )
    while module is not inner:
        if not type(module).__module__.startswith(("peft.", "torch._dynamo.", "torch.nn.parallel.")):
            raise LesionError(
                f"lesion.nll would skip what {type(module).__name__} does around its transformers model. Pass that "
                "model itself, or call yours inside lesion.mask."
            )
        module = next(child for child in module.children() if inner in child.modules())
    if not isinstance(inner, PreTrainedModel) or inner.get_output_embeddings() is None:
        raise LesionError(f"{type(inner).__name__} predicts no tokens. Load the model with AutoModelForCausalLM.")
    return inner


def require_no_virtual_tokens(model: Any, function: str) -> None:
    if any(adapter.is_prompt_learning for adapter in _adapters(as_module(model))):
        raise LesionError(
            f"lesion.{function} does not support prompt tuning or prefix tuning, which put virtual tokens before "
            "every text. Pass `model.get_base_model()` to do without them. lesion.mask and lesion.inject work as it is."
        )


def _adapters(module: nn.Module) -> list[Any]:
    """The configurations of the PEFT adapters that are active."""
    holders: list[Any] = [each for each in module.modules() if type(each).__module__ == "peft.peft_model"]
    return [holder.peft_config[name] for holder in holders for name in holder.active_adapters]


def bare(module: Any) -> Any:
    """What a PEFT layer, or torch.compile, calls in the end."""
    for name in ("base_layer", "_orig_mod"):
        if name in module._modules:
            return bare(module._modules[name])
    return module


def structure(model: nn.Module) -> Hashable:
    """Changes when a module is swapped, wrapped or hooked, after which what was tried on the model no longer holds."""
    return tuple(
        (id(module), len(module._forward_hooks), len(module._forward_pre_hooks), "forward" in vars(module))
        for module in model.modules()
    )
