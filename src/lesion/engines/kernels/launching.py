"""Launch kernels, or compile them side by side ahead of their first use."""

from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch


@dataclass
class _Ahead:
    threads: ThreadPoolExecutor
    begun: dict[Any, Future[Any]] = field(default_factory=dict)


_ahead: ContextVar[_Ahead | None] = ContextVar("ahead", default=None)


def launch(kernel: Any, grid: tuple[int, ...], *args: Any, **constants: Any) -> None:
    """`constants` are all that a compiled kernel depends on, besides the types of `args`."""
    ahead = _ahead.get()
    if ahead is None:
        kernel[grid](*args, **constants)
    elif (key := (kernel.fn, *constants.items(), *map(type, args))) not in ahead.begun:
        ahead.begun[key] = ahead.threads.submit(kernel[(0,)], *args, **constants)  # no program runs in an empty grid


@contextmanager
def compiling_ahead(device: torch.device) -> Iterator[None]:
    """Inside this, kernels are compiled and write nothing. One that fails to compile fails again when it is used."""
    with ThreadPoolExecutor(initializer=torch.cuda.set_device, initargs=(device,)) as threads:
        token = _ahead.set(_Ahead(threads))
        try:
            yield
        finally:
            _ahead.reset(token)


def is_compiling_ahead() -> bool:
    return _ahead.get() is not None


def is_hopper_class(device: torch.device) -> bool:
    """Whether a multiprocessor has the 227 KB of shared memory that the large tiles need."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] in (9, 10)
