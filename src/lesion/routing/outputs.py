"""Measure what each selected expert writes, in the same forward pass that records the routing."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from lesion.routing.sites import Site


@contextmanager
def output_sizes(site: Site, report: Callable[[Tensor], None]) -> Iterator[None]:
    """Report [tokens, k] norms of weighted expert outputs, or [tokens, 1] where only their sum exists."""
    shapes: list[tuple[torch.Size, int]] = []

    def one_slot_a_row(_: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        hidden, indices, weights = (*args, *kwargs.values())
        shapes.append((hidden.shape, indices.shape[-1]))
        rows = hidden.reshape(-1, hidden.shape[-1]).repeat_interleave(indices.shape[-1], 0)
        return (rows, indices.reshape(-1, 1), weights.reshape(-1, 1)), {}

    def add_slots_up(_: Any, __: Any, output: Tensor) -> Tensor:
        shape, active = shapes.pop()
        slots = output.reshape(-1, active, output.shape[-1])
        report(torch.linalg.vector_norm(slots, dim=-1, dtype=torch.float32))
        return slots.sum(1).view(*shape[:-1], -1)

    def whole_block(_: Any, __: Any, output: Any) -> None:
        written = output[0] if isinstance(output, tuple) else output
        report(torch.linalg.vector_norm(written, dim=-1, dtype=torch.float32).reshape(-1, 1))

    if site.handover == "indices":
        experts = site.experts[0]
        with (
            experts.register_forward_pre_hook(one_slot_a_row, with_kwargs=True),
            experts.register_forward_hook(add_slots_up),
        ):
            yield
    else:
        with site.block.register_forward_hook(whole_block):
            yield
