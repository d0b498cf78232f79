"""Run a model in pieces (before its layers, one layer, after its layers) without copying any of its code."""

from collections.abc import Callable, Collection, Iterator, Sized
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from transformers import Cache

from lesion.engines.hf.batch import Batch, Packing, laid_out_as
from lesion.routing.sites import Routers


@dataclass(frozen=True)
class Call:
    """What the model passes to a layer besides the hidden states."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    packing: Packing | None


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
        types = getattr(model.config.get_text_config(), "layer_types", None)
        self.kinds = [(types and types[at], *map(type, layer.modules())) for at, layer in enumerate(self.layers)]
        """Equal for layers that run the same code."""
        # Gemma 4's layers put their keys in a dictionary even where no later layer reads them.
        unshared = getattr(model.config.get_text_config(), "num_kv_shared_layers", None) == 0
        self._unread = {"shared_kv_states"} if unshared else set()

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
            read = [given for name, given in kwargs.items() if name not in self._unread]
            if any(isinstance(given, Cache) or _is_empty(given) for given in (*args, *read)):
                raise SharedStateError("its layers hand each other state")
            calls.append(Call(args, kwargs, batch.packing))
            handed.append(hidden_states.view_as(hidden_states))
            return handed[-1]

        with self.replaced(range(len(self.layers)), note):
            self.whole(batch)
        if len(calls) != len(self.layers):
            raise SharedStateError("its layers do not each run once")
        return handed[0], calls

    def step(self, index: int, hidden: Tensor, calls: list[Call]) -> Tensor:
        call = calls[index]
        fresh: dict[str, Any] = {name: {} for name in self._unread & set(call.kwargs)}
        with laid_out_as(call.packing):
            return self.layers[index](hidden, *call.args, **call.kwargs | fresh)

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
