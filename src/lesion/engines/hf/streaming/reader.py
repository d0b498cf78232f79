"""Read one layer's weights from a checkpoint as it is stored."""

import json
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.modeling_utils import LoadStateDictConfig

from lesion.engines.checkpoint import Checkpoint, is_other_modality

Weights = dict[str, Tensor]
DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}
READERS = 8


@dataclass(frozen=True)
class Stored:
    key: str
    file: str
    start: int
    shape: torch.Size
    dtype: torch.dtype | None
    pattern: str | None
    """The conversion rule that matched its name."""

    def read_into(self, target: Tensor) -> None:
        raw = target if target.dtype == self.dtype else torch.empty(len(target), dtype=self.dtype)
        with open(self.file, "rb") as file:
            file.seek(self.start)
            if file.readinto(raw.view(torch.uint8).numpy().data) != raw.nbytes:
                raise OSError(f"{self.file} is cut off")
        target.copy_(raw)


class LayerReader:
    """Names come from transformers' own conversion rules, so any layout that it loads can be read.

    A weight that is just stored tensors end to end, as stacked experts are, goes straight from the file to its place.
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
        self.converters = [rule for rule in self.rules if isinstance(rule, loading.WeightConverter)]
        self.sources: dict[str, list[Stored]] = defaultdict(list)
        with checkpoint.explained():
            for file in checkpoint.weight_files():
                self._index(file)

    def _index(self, file: str) -> None:
        renamings = [rule for rule in self.rules if isinstance(rule, loading.WeightRenaming)]
        with safe_open(file, "pt"), open(file, "rb") as stream:  # the first checks the file; the header gives offsets
            header_size = int.from_bytes(stream.read(8), "little")
            header = json.loads(stream.read(header_size))
        header.pop("__metadata__", None)
        for key, entry in header.items():
            name, pattern = loading.rename_source_key(
                key, renamings, self.converters, self.model.base_model_prefix, self.wanted
            )
            name, pattern = (name, pattern) if name in self.wanted else (key, None)
            start = 8 + header_size + entry["data_offsets"][0]
            self.sources[name].append(
                Stored(key, file, start, torch.Size(entry["shape"]), DTYPES.get(entry["dtype"]), pattern)
            )

    def read(self, layer: int | None) -> Weights:
        """`None` stands for all that is outside the layers. Weights that the checkpoint lacks are left out."""
        copies: list[tuple[Stored, Tensor]] = []
        weights, rest = {}, []
        for name in self.names[layer]:
            wanted, parts = self.wanted[name], self._end_to_end(name)
            if not parts:
                rest += self.sources[name]
                continue
            weights[name] = torch.empty(wanted.shape, dtype=wanted.dtype, pin_memory=self.pinned and layer is not None)
            copies += zip(parts, weights[name].view(-1).split([part.shape.numel() for part in parts]), strict=True)
        with self.checkpoint.explained(), ThreadPoolExecutor(READERS) as pool:
            list(pool.map(lambda copy: copy[0].read_into(copy[1]), copies))
            return weights | self._converted(rest, self.names[layer])

    def _end_to_end(self, name: str) -> list[Stored]:
        """The stored tensors that make up this weight, in order, if it needs nothing else done."""
        parts, shape = self.sources[name], self.wanted[name].shape
        if not parts or not all(part.dtype for part in parts) or any(kept in name for kept in self.dtype_plan):
            return []
        if parts[0].pattern is None:
            return parts if [part.shape for part in parts] == [shape] else []
        rule = next(rule for rule in self.converters if parts[0].pattern in rule.source_patterns)
        steps = [(type(step), getattr(step, "dim", None)) for step in rule.operations]
        if steps not in ([(loading.MergeModulelist, 0)], [(loading.MergeModulelist, 0), (loading.Concatenate, 1)]):
            return []
        ordered = sorted(parts, key=lambda part: loading.dot_natural_key(part.key))
        kinds = [[part for part in ordered if part.pattern == pattern] for pattern in rule.source_patterns]
        each = (shape[1] // len(kinds), *shape[2:])
        whole = all(len(kind) == shape[0] for kind in kinds) and all(part.shape == each for part in parts)
        return [part for expert in zip(*kinds, strict=True) for part in expert] if whole else []

    def _converted(self, parts: list[Stored], names: list[str]) -> Weights:
        if not parts:
            return {}
        with ExitStack() as stack:
            files: Any = {
                file: stack.enter_context(safe_open(file, "pt", backend="pread")) for file in {p.file for p in parts}
            }
            settings = LoadStateDictConfig(
                dtype=self.checkpoint.dtype, dtype_plan=self.dtype_plan, weight_mapping=self.rules
            )
            slices = {part.key: files[part.file].get_slice(part.key) for part in parts}
            report, _ = loading.convert_and_load_state_dict_in_model(self.model, slices, settings)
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
