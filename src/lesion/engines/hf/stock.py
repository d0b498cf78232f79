"""Whether a module is still as transformers made it."""

from typing import Any

from torch import nn

Patch = tuple[Any, str, Any]
"""An owner, an attribute's name, and what stands in for it."""


def is_stock(module: nn.Module) -> bool:
    """False once a quantizer, accelerate or the user has put in a forward pass of their own."""
    return "forward" not in vars(module)


def is_hooked(module: nn.Module) -> bool:
    return any(part._forward_hooks or part._forward_pre_hooks for part in module.modules())
