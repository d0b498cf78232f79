"""Whether a module is still as transformers made it."""

import sys
from collections.abc import Hashable, Iterable
from types import ModuleType
from typing import Any

from torch import nn

Patch = tuple[Any, str, Any]
"""An owner, an attribute's name, and what stands in for it."""


def is_stock(module: nn.Module) -> bool:
    """False once a quantizer, accelerate or the user has put in a forward pass of their own."""
    return "forward" not in vars(module)


def settings_of(module: nn.Module) -> Hashable:
    """Equal for modules that differ only in their weights and their layer."""
    plain = [(name, value) for name, value in vars(module).items() if isinstance(value, int | float | str)]
    shapes = [(name, weight.shape) for name, weight in module.named_parameters()]
    return type(module), *(each for each in plain if each[0] != "layer_idx"), *shapes


def is_hooked(module: nn.Module) -> bool:
    return any(part._forward_hooks or part._forward_pre_hooks for part in module.modules())


def sources_of(modules: Iterable[nn.Module]) -> set[ModuleType]:
    """The Python modules that define these parts."""
    return {sys.modules[type(module).__module__] for module in modules}
