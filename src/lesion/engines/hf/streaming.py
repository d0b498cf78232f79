"""Keep one layer on the device at a time, and read the next from the checkpoint meanwhile."""

from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import torch
import transformers
from safetensors import safe_open
from torch import nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    convert_and_load_state_dict_in_model,
    rename_source_key,
)
from transformers.modeling_utils import LoadStateDictConfig

from lesion.engines.checkpoint import Checkpoint, is_other_modality
from lesion.routing.sites import find_routers

Weights = dict[str, torch.Tensor]


class StreamedModel:
    """Tensors are renamed and merged by transformers' own loader, so any layout that it reads can be streamed."""

    def __init__(self, checkpoint: Checkpoint, device: torch.device) -> None:
        transformers.logging.disable_progress_bar()
        self.checkpoint, self.device = checkpoint, device
        self.model = checkpoint.skeleton()
        self.routers = find_routers(self.model)
        # The reader fills a second, empty model, so that it never touches one that is running.
        self._staging = checkpoint.skeleton()
        self._loading = LoadStateDictConfig(
            dtype=checkpoint.dtype,
            dtype_plan=self._staging._get_dtype_plan(checkpoint.dtype),
            weight_mapping=get_model_conversion_mapping(self._staging),
        )
        self._names: dict[int | None, list[str]] = defaultdict(list)
        for name in self._staging.state_dict():
            if not is_other_modality(name):
                self._names[self._layer_of(name)].append(name)
        self._sources = self._index()
        self._reader = ThreadPoolExecutor(1)
        self._ahead: tuple[int, Future[Weights]] | None = None
        self._held: int | None = None

        self._place(self._read(None))
        for target, source in self.model.get_expanded_tied_weights_keys(all_submodels=True).items():
            if self.model.get_parameter(target).is_meta:
                _assign(self.model, target, self.model.get_parameter(source))
        checkpoint.require_complete([name for name in self._names[None] if self.model.state_dict()[name].is_meta])
        for name, buffer in self.model.named_buffers():
            _assign(self.model, name, buffer.to(device))
        self._read_ahead(0)

    @contextmanager
    def hold(self, layer: int) -> Iterator[None]:
        if self._held == layer:
            yield
            return
        self._place(self._read_ahead(layer).result())
        self._ahead, self._held = None, layer
        self._read_ahead((layer + 1) % len(self.routers.layers))
        try:
            yield
        finally:
            self._held = None
            for name in self._names[layer]:
                _empty(self.model, name)

    def close(self) -> None:
        self._reader.shutdown(cancel_futures=True)

    def _layer_of(self, name: str) -> int | None:
        inside = name.removeprefix(f"{self.routers.layers_path}.")
        return None if inside == name else int(inside.partition(".")[0])

    def _index(self) -> dict[int | None, dict[str, list[str]]]:
        """For each layer, the tensors to read from each file."""
        rules = self._loading.weight_mapping or []
        renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
        converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
        wanted = self._staging.state_dict()
        sources: dict[int | None, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
        found = set()
        for file in self.checkpoint.weight_files():
            with self.checkpoint.explained(), safe_open(file, "pt") as tensors:
                for key in tensors.keys():  # noqa: SIM118 (not a dict)
                    name = rename_source_key(key, renamings, converters, self._staging.base_model_prefix, wanted)[0]
                    name = name if name in wanted else key
                    if name in wanted and not is_other_modality(name):
                        sources[self._layer_of(name)][file].append(key)
                        found.add(self._layer_of(name))
        self.checkpoint.require_complete([names[0] for layer, names in self._names.items() if layer not in found])
        return sources

    def _read_ahead(self, layer: int) -> Future[Weights]:
        if self._ahead is None or self._ahead[0] != layer:
            self._ahead = (layer, self._reader.submit(self._read, layer))
        return self._ahead[1]

    def _read(self, layer: int | None) -> Weights:
        with ExitStack() as files, self.checkpoint.explained():
            slices = {}
            for file, keys in self._sources[layer].items():
                tensors = files.enter_context(safe_open(file, "pt", backend="pread"))
                slices.update({key: tensors.get_slice(key) for key in keys})
            loading, _ = convert_and_load_state_dict_in_model(self._staging, slices, self._loading)
        faulty = {*loading.conversion_errors, *(mismatch[0] for mismatch in loading.mismatched_keys)}
        missing = loading.missing_keys & set(self._names[layer])
        self.checkpoint.require_complete([*faulty, *(missing if layer is not None else ())])
        staged = self._staging.state_dict()
        weights = {name: staged[name] for name in self._names[layer] if name not in missing}
        for name in weights:
            _empty(self._staging, name)
        if self.device.type == "cuda" and layer is not None:
            return {name: tensor.pin_memory() for name, tensor in weights.items()}
        return weights

    def _place(self, weights: Weights) -> None:
        for name in list(weights):
            _assign(self.model, name, weights.pop(name).to(self.device, non_blocking=True))


def _assign(model: nn.Module, name: str, tensor: torch.Tensor) -> None:
    path, _, leaf = name.rpartition(".")
    owner = model.get_submodule(path)
    wrap = leaf in owner._parameters and not isinstance(tensor, nn.Parameter)
    setattr(owner, leaf, nn.Parameter(tensor, requires_grad=False) if wrap else tensor)


def _empty(model: nn.Module, name: str) -> None:
    path, _, leaf = name.rpartition(".")
    _assign(model, name, getattr(model.get_submodule(path), leaf).detach().to("meta"))
