"""Spans laid out as tensors: end to end in one row, or padded on the right.

S spans, R distinct texts, T tokens (padding included), N scored tokens, H hidden size.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lesion.core.batching import batches, like_lengths
from lesion.core.requests import Ints, Span

MIXER_BATCH = {"cuda": (512, 8192), "cpu": (32, 512)}
"""For a layer that needs padded rows: what a call costs, and the most that one takes, both in tokens."""


@dataclass(frozen=True)
class Packing:
    lengths: list[int]
    first: Tensor
    """[T]: for each token, where its own text begins."""
    positions: Tensor
    """[T]: its place in that text."""

    @cached_property
    def host_bounds(self) -> Tensor:
        """[R + 1]: where each text begins, and the last one ends."""
        return torch.tensor([0, *self.lengths]).cumsum(0)

    @cached_property
    def bounds(self) -> Tensor:
        return self.host_bounds.to(self.first.device)

    @cached_property
    def padded_rows(self) -> tuple[list[Tensor], Tensor]:
        """The places of groups of texts as [rows, width], and where each of the T tokens is among them all.

        A row is padded with its own last token.
        """
        overhead, most = MIXER_BATCH["cuda" if self.first.is_cuda else "cpu"]
        lengths, starts = np.array(self.lengths), self.host_bounds.numpy()
        groups, back, taken = [], np.empty(len(self.first), np.int64), 0
        for alike in like_lengths(self.lengths, overhead):
            for part in batches(lengths[alike].tolist(), most, padded=True):
                texts = np.array(alike)[part]
                width = lengths[texts].max()
                groups.append(starts[texts, None] + np.minimum(np.arange(width), lengths[texts, None] - 1))
                rows = taken + width * np.arange(len(texts))
                back[_ranges(starts[texts], lengths[texts])] = _ranges(rows, lengths[texts])
                taken += groups[-1].size
        device = self.first.device
        return [torch.from_numpy(group).to(device) for group in groups], torch.from_numpy(back).to(device)


_current: ContextVar[Packing | None] = ContextVar("packing", default=None)


@contextmanager
def laid_out_as(packing: Packing | None) -> Iterator[None]:
    """Tells attention and recurrent layers, deep in the model's own code, where the texts lie."""
    token = _current.set(packing)
    try:
        yield
    finally:
        _current.reset(token)


def current_packing() -> Packing:
    packing = _current.get()
    assert packing, "a model that is patched for packed texts was given padded ones"
    return packing


class Batch:
    def __init__(self, spans: Sequence[Span], packed: bool, device: torch.device) -> None:
        self.spans, self.device = spans, device
        # A last token predicts nothing, and answer options that differ only there share a row.
        distinct: dict[tuple[int, tuple[int, ...]], int] = {}
        self.row_of = [distinct.setdefault((span.fold, span.tokens[:-1]), len(distinct)) for span in spans]  # [S]
        folds, rows = zip(*distinct, strict=True)
        self.lengths = np.array([len(row) for row in rows])  # [R]
        widths = self.lengths if packed else np.full(len(rows), self.lengths.max())
        self.offsets = np.cumsum(widths) - widths  # [R]
        self.shape = (1, int(widths.sum())) if packed else (len(rows), int(widths[0]))
        self.real = _ranges(self.offsets, self.lengths)  # the places among T that are not padding

        ids, owners = np.zeros(widths.sum(), np.int64), np.full(widths.sum(), len(rows))
        ids[self.real] = np.fromiter(chain.from_iterable(rows), np.int64, len(self.real))
        owners[self.real] = np.repeat(np.arange(len(rows)), self.lengths)
        self.owners = self._tensor(owners)  # [T]: each token's text, or R for padding
        self.folds = self._tensor(np.repeat(folds, widths))  # [T]
        self.inputs: dict[str, Any] = {"input_ids": self._tensor(ids).view(self.shape), "use_cache": False}
        self.packing: Packing | None = None
        if packed:
            first = np.repeat(self.offsets, widths)
            begins, places = (self._tensor(each.astype(np.int32)) for each in (first, self.real - first))
            self.packing = Packing(self.lengths.tolist(), begins, places)
            self.inputs["position_ids"] = places.long()[None]
            # Given a mask, transformers does not search the positions for text boundaries, which waits for the device.
            self.inputs["attention_mask"] = torch.ones(self.shape, dtype=torch.bool, device=device)

        self.scored = np.array([span.scored for span in spans])  # [S]
        starts = self.offsets[self.row_of] + [span.start - 1 for span in spans]
        positions = _ranges(starts, self.scored)
        targets = ids[np.minimum(positions + 1, len(ids) - 1)]
        targets[np.cumsum(self.scored) - 1] = [span.tokens[-1] for span in spans]
        self.positions, self.targets = self._tensor(positions), self._tensor(targets)  # [N], [N]

    @property
    def tokens(self) -> int:
        return self.shape[0] * self.shape[1]

    def subset(self, rows: set[int], hidden: Tensor) -> tuple["Batch", Tensor, Ints]:
        """A batch of only these rows, their hidden states, and where their scores go among this batch's."""
        kept = [index for index, row in enumerate(self.row_of) if row in rows]
        smaller = Batch([self.spans[index] for index in kept], self.packing is not None, self.device)
        sources = np.zeros(smaller.tokens, np.int64)
        sources[smaller.real] = _ranges(self.offsets[sorted(rows)], smaller.lengths)
        moved = hidden.flatten(0, 1)[self._tensor(sources)].unflatten(0, smaller.shape)  # [*shape, H]
        return smaller, moved, _ranges((np.cumsum(self.scored) - self.scored)[kept], smaller.scored)

    def _tensor(self, array: Ints) -> Tensor:
        return torch.from_numpy(array).to(self.device)


def _ranges(starts: Ints, lengths: Ints) -> Ints:
    """`range(start, start + length)` for each pair, joined."""
    return np.repeat(starts - (np.cumsum(lengths) - lengths), lengths) + np.arange(lengths.sum())
