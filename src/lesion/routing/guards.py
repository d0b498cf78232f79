"""Keep a user's own code from getting round lesion's hooks."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.utils.module_tracker import ModuleTracker
from transformers import PreTrainedModel

from lesion.core.errors import LesionError
from lesion.core.patching import patched
from lesion.routing.sites import Routers

_TRACKER = ModuleTracker()


def in_backward_pass() -> bool:
    """Gradient checkpointing runs layers a second time there."""
    return _TRACKER.is_bw


class _OneCaller:
    def __init__(self) -> None:
        self.thread: int | None = None
        self.lock = threading.Lock()

    def enter(self, *_: Any) -> None:
        with self.lock:
            if self.thread not in (None, threading.get_ident()):
                raise LesionError("Two threads are calling the model at once, which lesion cannot follow. Use one.")
            self.thread = threading.get_ident()

    def leave(self, *_: Any) -> None:
        if self.thread == threading.get_ident():
            self.thread = None

    def __deepcopy__(self, _: Any) -> NoReturn:
        raise LesionError("A copy made inside a lesion block would keep its hooks for ever. Copy the model outside.")


@contextmanager
def hooks_obeyed(model: nn.Module, routers: Routers) -> Iterator[None]:
    """A compiled graph ignores hooks that were added after it, so nothing runs compiled meanwhile."""
    with torch.compiler.set_stance("force_eager"), ExitStack() as hooks:
        for module in {model, routers.backbone}:
            caller = _OneCaller()
            hooks.enter_context(module.register_forward_pre_hook(caller.enter, prepend=True))
            hooks.enter_context(module.register_forward_hook(caller.leave, always_call=True))
        yield


@contextmanager
def saving_refused(model: nn.Module) -> Iterator[None]:
    def refuse(*_: Any, **__: Any) -> NoReturn:
        raise LesionError(
            "A mask or an injection changes no weight, so save_pretrained would write the whole model, unchanged. "
            "`lesion prune MODEL --drop FAMILY --out DIR` writes it without those experts. To save it as it is, do "
            "so outside the block."
        )

    with ExitStack() as stack:
        for module in model.modules():
            if isinstance(module, PreTrainedModel):
                stack.enter_context(patched(module, "save_pretrained", refuse))
        yield


@contextmanager
def both_passes_inside(routers: Routers) -> Iterator[None]:
    """With gradient checkpointing, a backward pass routes again, and must do so as its forward pass did."""
    is_open, seen_forward = True, False

    def refuse() -> NoReturn:
        raise LesionError(
            "With gradient checkpointing, the backward pass routes every token again. Put the forward pass and "
            "`backward()` inside the same lesion.mask or lesion.inject block."
        )

    def before_routing(*_: Any) -> None:
        nonlocal seen_forward
        if not in_backward_pass():
            seen_forward = True
        elif not seen_forward:
            refuse()

    def before_backward(_: Tensor) -> None:
        if not is_open:
            refuse()

    def after_layer(layer: nn.Module, _: Any, output: Any) -> None:
        hidden = output[0] if isinstance(output, tuple) else output
        if getattr(layer, "gradient_checkpointing", False) and layer.training and hidden.requires_grad:
            hidden.register_hook(before_backward)

    with ExitStack() as hooks:
        for site in routers.sites:
            hooks.enter_context(site.selector.register_forward_pre_hook(before_routing, prepend=True))
            hooks.enter_context(site.decoder_layer.register_forward_hook(after_layer))
        try:
            yield
        finally:
            is_open = False
