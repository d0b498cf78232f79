"""Run one layer on a small batch under many conditions, without its Python each time.

On a few thousand tokens a GPU ends a layer sooner than Python can launch it. So the launches are recorded once, as a
CUDA graph, and replayed with another hidden state and another edit. They are the same kernels, so no score changes.
"""

import weakref
from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from functools import cache, partial

import torch
from torch import Tensor

from lesion.engines.hf.stack import Call, Stack
from lesion.routing.edits import LayerEdit
from lesion.routing.steering import UNTOUCHED, Steering

MOST_ELEMENTS = 20_000_000
"""Of a hidden state. Beyond it the GPU is the slower of the two, and copying states in and out is a loss."""
FEWEST_REPLAYS = 3


@dataclass(frozen=True)
class Recording:
    graph: torch.cuda.CUDAGraph
    hidden: Tensor
    edit: LayerEdit
    output: Tensor
    violations: list[tuple[int, Tensor]]
    slots: Counter[int]

    def replay(self, hidden: Tensor, edit: LayerEdit, steering: Steering) -> Tensor:
        self.hidden.copy_(hidden)
        for name, table in edit.tables.items():
            getattr(self.edit, name).copy_(table)
        self.graph.replay()
        steering.violations.extend((layer, count.clone()) for layer, count in self.violations)
        steering.slots.update(self.slots)
        return self.output.clone()


class Recorder:
    """Recordings run one after another, and their results are copied out at once, so all share one pool of memory."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._latest: torch.cuda.CUDAGraph | None = None
        """A pool lives only as long as a graph that uses it."""
        self._first_call: weakref.ref[Call] | None = None
        self._kinds: set[Hashable] = set()

    def meets_again(self, calls: list[Call], kind: Hashable) -> bool:
        """Whether a layer of this kind has run on this batch, with no other batch since."""
        if calls[0] is not (self._first_call and self._first_call()):
            self._first_call, self._kinds = weakref.ref(calls[0]), set()
        again = kind in self._kinds
        self._kinds.add(kind)
        return again

    def record(self, step: Callable[[Tensor], Tensor], hidden: Tensor, layer: int, steering: Steering) -> Recording:
        edits, slots, known = steering.edits, steering.slots.copy(), len(steering.violations)
        edit = edits.get(layer, UNTOUCHED)
        edit = replace(edit, **{name: table.clone() for name, table in edit.tables.items()})
        graph, hidden = torch.cuda.CUDAGraph(), torch.empty_like(hidden)
        steering.edits = {layer: edit}
        try:
            # `torch.cuda.graph` would wait for the device and empty the allocator's cache, for every layer.
            with torch.cuda.stream(_recording_stream(self.device)):
                graph.capture_begin(self._latest.pool() if self._latest else None, capture_error_mode="thread_local")
                try:
                    output = step(hidden)
                finally:
                    graph.capture_end()
            self._latest = graph
            return Recording(graph, hidden, edit, output, steering.violations[known:], steering.slots - slots)
        finally:  # nothing has run yet
            steering.edits = edits
            del steering.violations[known:]
            steering.slots.subtract(steering.slots - slots)


class LayerSteps:
    """One layer on one batch, `due` times.

    A recording cannot wait for the device, so each kind of layer first runs plainly on the batch, which fills the
    caches of masks and tables. No other batch may run before the last replay, or they would be emptied.
    """

    def __init__(self, stack: Stack, steering: Steering, layer: int, recorder: Recorder | None, due: int) -> None:
        self.stack, self.steering, self.layer, self.recorder, self.due = stack, steering, layer, recorder, due
        self._recordings: dict[Hashable, Recording] = {}

    def run(self, hidden: Tensor, calls: list[Call]) -> Tensor:
        step, edit = partial(self.stack.step, self.layer, calls=calls), self.steering.edits.get(self.layer, UNTOUCHED)
        kind, recorder = tuple((name, len(table)) for name, table in edit.tables.items()), self.recorder
        pays = self.due >= FEWEST_REPLAYS and hidden.numel() <= MOST_ELEMENTS
        self.due -= 1
        warm = recorder is not None and recorder.meets_again(calls, self.stack.kinds[self.layer])
        if recorder and warm and pays and kind not in self._recordings:
            try:
                self._recordings[kind] = recorder.record(step, hidden, self.layer, self.steering)
            except torch.OutOfMemoryError:  # a recording cannot use the allocator's cache, and a plain step can
                self.recorder = None
        recording = self._recordings.get(kind)
        return recording.replay(hidden, edit, self.steering) if recording else step(hidden)


@cache
def _recording_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
