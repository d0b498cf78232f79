"""Copy between strided tensors 16 bytes at a time. torch moves one element at a time, at a third of the bandwidth."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

WORD = torch.complex128


def copy_into(target: Tensor, source: Tensor) -> Tensor:
    if (target.shape, target.dtype) == (source.shape, source.dtype) and _in_words(target) and _in_words(source):
        target.view(WORD).copy_(source.view(WORD))
        return target
    return target.copy_(source)


def contiguous(tensor: Tensor) -> Tensor:
    return tensor if tensor.is_contiguous() else copy_into(tensor.new_empty(tensor.shape), tensor)


def _in_words(tensor: Tensor) -> bool:
    steps = (tensor.storage_offset(), *tensor.shape[-1:], *tensor.stride()[:-1])
    aligned = all(step * tensor.element_size() % WORD.itemsize == 0 for step in steps)
    return tensor.ndim > 0 and tensor.stride(-1) == 1 and aligned


def _join_channels(parts: Sequence[Tensor]) -> Tensor:
    sizes = [part.shape[-1] for part in parts]
    joined = parts[0].new_empty(*parts[0].shape[:-1], sum(sizes))
    for target, part in zip(joined.split(sizes, -1), parts, strict=True):
        copy_into(target, part)
    return joined


class WideCopies(TorchFunctionMode):
    """For latent attention, which puts every query and key together from two pieces."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is Tensor.copy_ and len(args) == 2 and isinstance(args[1], Tensor) and not kwargs:
            return copy_into(*args)
        on_channels = func is torch.cat and len(args) == 1 and kwargs == {"dim": -1}
        if on_channels and len({(part.shape[:-1], part.dtype) for part in args[0]}) == 1:
            return _join_channels(args[0])
        return func(*args, **kwargs)


def with_wide_copies(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with WideCopies():
        return forward(*args, **kwargs)
