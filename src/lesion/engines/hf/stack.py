"""Run a model in pieces (before its layers, one layer, after its layers) without copying any of its code."""

from collections.abc import Callable, Collection, Iterator, Sized
from contextlib import contextmanager, suppress
from typing import Any

from torch import Tensor, nn
from transformers import Cache

from lesion.engines.hf.batch import Batch
from lesion.engines.hf.fast.packing import laid_out_as
from lesion.routing.sites import Routers

Call = tuple[tuple[Any, ...], dict[str, Any]]
"""What the model passes to a layer besides the hidden states."""


class SharedStateError(Exception):
    """The layers cannot be run one at a time."""


class _Reached(Exception):
    pass


class _StandIn(nn.Module):
    def __init__(self, layer: nn.Module, answer: Callable[..., Tensor]) -> None:
        super().__init__()
        vars(self).update(layer=layer, forward=answer)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["layer"], name)  # models read settings off their layers


class Stack:
    def __init__(self, model: Any, routers: Routers) -> None:
        self.model, self.layers = model, routers.layers

    def whole(self, batch: Batch) -> Tensor:
        """One forward pass, up to what the output layer would receive."""
        received = []

        def stop(_: Any, args: tuple[Tensor, ...]) -> None:
            received.append(args[0])
            raise _Reached

        head = self.model.get_output_embeddings()
        with head.register_forward_pre_hook(stop), laid_out_as(batch.packing), suppress(_Reached):
            self.model(**batch.inputs)
        return received[0]

    def enter(self, batch: Batch) -> tuple[Tensor, list[Call]]:
        """What the first layer receives, and how each layer is called."""
        handed: list[Tensor] = []
        calls: list[Call] = []

        def note(hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            if handed and hidden_states is not handed[-1]:
                raise SharedStateError("the model computes between its layers")
            if any(isinstance(given, Cache) or _is_empty(given) for given in (*args, *kwargs.values())):
                raise SharedStateError("its layers hand each other state")
            calls.append((args, kwargs))
            handed.append(hidden_states.view_as(hidden_states))
            return handed[-1]

        with self.replaced(range(len(self.layers)), note):
            self.whole(batch)
        if len(calls) != len(self.layers):
            raise SharedStateError("its layers do not each run once")
        return handed[0], calls

    def step(self, index: int, hidden: Tensor, calls: list[Call]) -> Tensor:
        args, kwargs = calls[index]
        return self.layers[index](hidden, *args, **kwargs)

    def leave(self, batch: Batch, hidden: Tensor) -> Tensor:
        """From the last layer's output to what the output layer receives."""
        with self.replaced(range(len(self.layers)), lambda *_, **__: hidden):
            return self.whole(batch)

    @contextmanager
    def replaced(self, indices: Collection[int], answer: Callable[..., Tensor] | None = None) -> Iterator[None]:
        """Have `answer` called in place of these layers. By default they are skipped."""
        originals = {index: self.layers[index] for index in indices}
        try:
            for index, layer in originals.items():
                self.layers[index] = _StandIn(layer, answer or (lambda hidden_states, *_, **__: hidden_states))
            yield
        finally:
            for index, layer in originals.items():
                self.layers[index] = layer


def _is_empty(given: Any) -> bool:
    """An empty container is passed to a layer only for it to fill."""
    return isinstance(given, Sized) and not isinstance(given, Tensor | tuple | str) and len(given) == 0
