"""What becomes of each stored tensor. The checkpoint keeps its own names, layout and precision.

Which weights belong to experts is not listed here: they are those whose shape changes when transformers builds the
model with fewer experts.
"""

import re
from dataclasses import dataclass, replace
from typing import Any

from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping

from lesion.core.errors import LesionError
from lesion.core.experts import ExpertSet
from lesion.engines.checkpoint import Checkpoint
from lesion.engines.weights.inventory import NOT_FOR_SCORING
from lesion.engines.weights.stored import Stored, list_tensors
from lesion.routing.sites import LAYER_PATH, is_other_modality

EXPERT_NUMBER = re.compile(r"(?<=\.experts\.)\d+(?=\.)")
LAYER_NUMBER = re.compile(r"\blayers\.(\d+)\.")


@dataclass(frozen=True)
class Source:
    key: str
    stored: Stored
    name: str
    """The model's weight that it is loaded into. For a tensor that has none, such as a scale, a name beside it."""
    steps: tuple[Any, ...]
    """What transformers does to it on the way."""


@dataclass(frozen=True)
class Copy:
    """One tensor of the new checkpoint."""

    source: Stored
    key: str
    dim: int = 0
    rows: tuple[int, ...] | None = None
    """What is kept along `dim`, if not all."""


def stored_tensors(checkpoint: Checkpoint) -> list[Source]:
    model = checkpoint.outline
    rules, weights = get_model_conversion_mapping(model), model.state_dict()
    renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]
    steps = {pattern: tuple(rule.operations) for rule in converters for pattern in rule.source_patterns}
    with checkpoint.explained():
        stored = {key: tensor for file in checkpoint.weight_files() for key, tensor in list_tensors(file).items()}
    tensors = []
    # In the loader's order, since some of its renamings depend on the names that came before.
    for key in sorted(stored, key=loading.dot_natural_key):
        name, pattern = loading.rename_source_key(key, renamings, converters, model.base_model_prefix, weights)
        if name not in weights and key in weights:
            name, pattern = key, None
        tensors.append(Source(key, stored[key], name, steps.get(pattern, ())))
    return tensors


def draft_keys(checkpoint: Checkpoint, tensors: list[Source]) -> set[str]:
    """The layers that draft tokens for speculative decoding, if they have experts.

    They share the model's count of experts, and a forward pass never runs them, so nothing says which could go.
    """
    weights, depth = checkpoint.outline.state_dict(), len(checkpoint.routers.layers)

    def is_draft(tensor: Source) -> bool:
        layer = LAYER_NUMBER.search(tensor.name)
        if NOT_FOR_SCORING["multi-token prediction"].search(tensor.key):
            return True
        return bool(layer and int(layer[1]) >= depth and not is_other_modality(tensor.name))

    drafts = {tensor.key for tensor in tensors if tensor.name not in weights and is_draft(tensor)}
    return drafts if any(".experts." in key for key in drafts) else set()


class Cutter:
    """Turns the source's tensors into those of `smaller`, or refuses."""

    def __init__(self, checkpoint: Checkpoint, smaller: Checkpoint) -> None:
        self.checkpoint, self.layout = checkpoint, checkpoint.routers.layout
        self.shapes = {name: tuple(weight.shape) for name, weight in checkpoint.outline.state_dict().items()}
        after = {name: tuple(weight.shape) for name, weight in smaller.outline.state_dict().items()}
        self.lost = self.layout.experts - smaller.routers.layout.experts
        same_routing = replace(smaller.routers.layout, experts=self.layout.experts) == self.layout
        if not self.lost or not same_routing or after.keys() != self.shapes.keys():
            raise self._refusal("its configuration has no one number of experts that lesion knows")
        self.changed = {name: shape for name, shape in after.items() if shape != self.shapes[name]}
        self.changed_modules = {name.rpartition(".")[0] for name in self.changed}
        paths = {module: path for path, module in checkpoint.outline.named_modules()}
        blocks = tuple(f"{paths[site.block]}." for site in checkpoint.routers.sites)
        for name in self.changed:
            if not name.startswith(blocks):
                raise self._refusal(f"its number of experts also sizes {name}, which no mask covers")

    def copies(self, tensors: list[Source], dropped: ExpertSet) -> list[Copy]:
        return [copy for tensor in tensors if (copy := self._copy(tensor, dropped))]

    def _copy(self, tensor: Source, dropped: ExpertSet) -> Copy | None:
        place = LAYER_PATH.match(tensor.name)
        gone = dropped.get(int(place[2])) if place else None
        unknown = tensor.name not in self.shapes and not is_other_modality(tensor.name)
        # Such as the scales of quantized experts, or of a quantized router.
        beside = unknown and (".experts." in tensor.name or tensor.name.rpartition(".")[0] in self.changed_modules)
        if tensor.name not in self.changed and not beside:
            return Copy(tensor.stored, tensor.key)
        if gone is None:
            raise self._refusal(f"{tensor.key} belongs to none of its MoE layers")
        if number := EXPERT_NUMBER.search(tensor.key):
            expert = int(number[0])
            renumbered = EXPERT_NUMBER.sub(str(expert - sum(each < expert for each in gone)), tensor.key)
            return None if expert in gone else Copy(tensor.stored, renumbered)
        shape = tensor.stored.shape
        if beside and shape.numel() == 1:  # one scale for all
            return Copy(tensor.stored, tensor.key)
        dim, size, rows_each = (0, self.layout.experts, 1) if beside else self._expert_dimension(tensor)
        if shape[dim : dim + 1] != (size,):
            raise self._refusal(f"{tensor.key} has the shape {list(shape)}, with no row for each expert")
        # Rows past the routed experts' stand for shared experts, or for doing nothing, and stay.
        return Copy(tensor.stored, tensor.key, dim, tuple(row for row in range(size) if row // rows_each not in gone))

    def _expert_dimension(self, tensor: Source) -> tuple[int, int, int]:
        """As stored: which dimension runs over the experts, its size, and the rows that each expert has."""
        before, after = self.shapes[tensor.name], self.changed[tensor.name]
        dim = next(dim for dim, size in enumerate(before) if size != after[dim])
        size, rows_each = before[dim], (before[dim] - after[dim]) // self.lost
        for step in reversed(tensor.steps):
            if isinstance(step, loading.Transpose):
                first, second = step.dim0 % len(before), step.dim1 % len(before)
                dim = {first: second, second: first}.get(dim, dim)
        return dim, size, rows_each

    def _refusal(self, reason: str) -> LesionError:
        fix = "Mask the experts as the model runs, with lesion.mask."
        if self.checkpoint.quantization:
            fix = "Prune the model that it was made from, and quantize the result."
        return LesionError(f"{self.checkpoint.name} cannot be pruned: {reason}. {fix}")
