"""Read one layer's weights from a checkpoint as it is stored."""

from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.modeling_utils import LoadStateDictConfig

from lesion.engines.checkpoint import Checkpoint
from lesion.engines.weights.inventory import Entry, require_finite
from lesion.engines.weights.unpacking import Source
from lesion.routing.sites import is_other_modality

Weights = dict[str, Tensor]
READERS = 8


class LayerReader:
    """A weight that is just stored tensors end to end, as stacked experts are, goes from the file to its place.

    The library's loader would copy it three times, which takes longer than the layer's arithmetic.
    """

    def __init__(self, checkpoint: Checkpoint, pinned: bool) -> None:
        self.checkpoint, self.pinned, self.model = checkpoint, pinned, checkpoint.skeleton()
        self.rules = get_model_conversion_mapping(self.model)
        self.dtype_plan = self.model._get_dtype_plan(checkpoint.dtype)
        self.wanted: Weights = self.model.state_dict()
        self.names: dict[int | None, list[str]] = defaultdict(list)
        prefix = f"{checkpoint.routers.layers_path}."
        for name in (name for name in self.wanted if not is_other_modality(name)):
            self.names[int(name.removeprefix(prefix).partition(".")[0]) if name.startswith(prefix) else None].append(
                name
            )
        self.inventory = checkpoint.inventory
        self._checked: set[int | None] = set()

    def read(self, layer: int | None) -> Weights:
        """`None` stands for all that is outside the layers. Weights that the checkpoint lacks are left out."""
        copies: list[tuple[Source, Tensor]] = []
        weights, rest = {}, []
        for name in self.names[layer]:
            wanted, parts = self.wanted[name], self._end_to_end(name)
            if not parts:
                rest += self.inventory.entries.get(name, [])
                continue
            weights[name] = torch.empty(wanted.shape, dtype=wanted.dtype, pin_memory=self.pinned and layer is not None)
            copies += zip(parts, weights[name].view(-1).split([part.shape.numel() for part in parts]), strict=True)
        with self.checkpoint.explained(), ThreadPoolExecutor(READERS) as pool:
            list(pool.map(lambda copy: copy[0].read_into(copy[1]), copies))
            weights |= self._converted(rest, self.names[layer])
        if layer not in self._checked:
            require_finite(self.checkpoint.name, weights.items())
            self._checked.add(layer)
        return weights

    def _end_to_end(self, name: str) -> list[Source]:
        """The stored tensors that make up this weight, in order, if it needs nothing else done."""
        parts, shape = self.inventory.entries.get(name), self.wanted[name].shape
        if not parts or any(kept in name for kept in self.dtype_plan):
            return []
        if parts[0].pattern is None:
            return [parts[0].source]
        rule = self.inventory.rule_of[parts[0].pattern]
        steps = [(type(step), getattr(step, "dim", None)) for step in rule.operations]
        if steps not in ([(loading.MergeModulelist, 0)], [(loading.MergeModulelist, 0), (loading.Concatenate, 1)]):
            return []
        kinds = [[part.source for part in parts if part.pattern == pattern] for pattern in rule.source_patterns]
        each = (shape[1] // len(kinds), *shape[2:])
        whole = all(len(kind) == shape[0] for kind in kinds) and all(part.source.shape == each for part in parts)
        return [part for expert in zip(*kinds, strict=True) for part in expert] if whole else []

    def _converted(self, parts: list[Entry], names: list[str]) -> Weights:
        if not parts:
            return {}
        dtype = self.checkpoint.dtype
        settings = LoadStateDictConfig(dtype=dtype, dtype_plan=self.dtype_plan, weight_mapping=self.rules)
        sources = {part.key: part.source for part in parts}
        report, _ = loading.convert_and_load_state_dict_in_model(self.model, sources, settings)
        faulty = {*report.missing_keys, *(mismatch[0] for mismatch in report.mismatched_keys)}
        loaded = self.model.state_dict()
        weights = {name: loaded[name] for name in names if name not in faulty}
        for name, tensor in weights.items():
            assign(self.model, name, tensor.to("meta"))
        return weights


def assign(model: torch.nn.Module, name: str, tensor: Tensor) -> None:
    path, _, leaf = name.rpartition(".")
    owner = model.get_submodule(path)
    wrap = leaf in owner._parameters and not isinstance(tensor, torch.nn.Parameter)
    setattr(owner, leaf, torch.nn.Parameter(tensor, requires_grad=False) if wrap else tensor)
