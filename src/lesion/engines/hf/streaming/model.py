"""Keep one layer on the device at a time, and read the next from the checkpoint meanwhile."""

from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager

import torch

from lesion.engines.checkpoint import Checkpoint
from lesion.engines.hf.streaming.reader import LayerReader, Weights, assign
from lesion.routing.sites import find_routers


class StreamedModel:
    def __init__(self, checkpoint: Checkpoint, device: torch.device) -> None:
        self.checkpoint, self.device, self.model = checkpoint, device, checkpoint.skeleton()
        self.routers = find_routers(self.model)
        self._reader = LayerReader(checkpoint, pinned=device.type == "cuda")
        self._thread = ThreadPoolExecutor(1)
        self._ahead: tuple[int, Future[Weights]] | None = None
        self._held: int | None = None

        self._place(self._reader.read(None))
        for target, source in self.model.get_expanded_tied_weights_keys(all_submodels=True).items():
            if self.model.get_parameter(target).is_meta:
                assign(self.model, target, self.model.get_parameter(source))
        placed = self.model.state_dict()
        checkpoint.require_complete([name for name in self._reader.names[None] if placed[name].is_meta])
        for name, buffer in self.model.named_buffers():
            assign(self.model, name, buffer.to(device))

    @contextmanager
    def hold(self, layer: int) -> Iterator[None]:
        if self._held == layer:
            yield
            return
        weights, names = self._read_ahead(layer).result(), self._reader.names[layer]
        self._ahead = None
        self.checkpoint.require_complete([name for name in names if name not in weights])
        try:
            self._place(weights)
            self._held = layer
            self._read_ahead((layer + 1) % len(self.routers.layers))
            yield
        finally:
            self._held = None
            for name in names:
                assign(self.model, name, self._reader.wanted[name].to("meta"))

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)

    def _read_ahead(self, layer: int) -> Future[Weights]:
        if self._ahead and self._ahead[0] != layer:
            self._ahead[1].exception()  # let it finish, so that its memory is used again
            self._ahead = None
        self._ahead = self._ahead or (layer, self._thread.submit(self._reader.read, layer))
        return self._ahead[1]

    def _place(self, weights: Weights) -> None:
        for name in list(weights):
            # The copy is waited for, so that the next layer can be read into the same pinned memory.
            assign(self.model, name, weights.pop(name).to(self.device))
