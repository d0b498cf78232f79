"""Settings in a model's configuration that change what its forward pass returns."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import nn
from transformers import PreTrainedConfig

PLAIN = {"output_router_logits": False, "output_hidden_states": False, "_output_attentions": False, "return_dict": True}


def configs_within(config: Any) -> Iterator[Any]:
    yield config
    for value in list(vars(config).values()):
        if isinstance(value, PreTrainedConfig):
            yield from configs_within(value)


def plain_outputs(config: Any) -> dict[str, bool]:
    """The changes after which a model collects nothing from its layers, and computes no auxiliary loss."""
    return {name: value for name, value in PLAIN.items() if bool(vars(config).get(name, value)) != value}


@contextmanager
def returning_logits_only(model: nn.Module) -> Iterator[None]:
    held = (vars(module).get("config") for module in model.modules())
    configs = {id(config): config for config in held if isinstance(config, PreTrainedConfig)}
    with ExitStack() as stack:
        for config in (part for whole in configs.values() for part in configs_within(whole)):
            for name, value in plain_outputs(config).items():
                stack.callback(vars(config).__setitem__, name, vars(config)[name])
                vars(config)[name] = value
        yield
