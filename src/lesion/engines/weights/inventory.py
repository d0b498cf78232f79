"""Give every stored tensor its place in the model, or a reason to have none. transformers would drop it in silence."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping

from lesion.core.errors import LesionError
from lesion.engines.weights.stored import Stored
from lesion.engines.weights.unpacking import Source
from lesion.routing.sites import is_other_modality

NOT_FOR_SCORING = {
    "multi-token prediction": re.compile(r"(^|[._])(mtp|nextn)"),
    "image or audio input": re.compile(r"vision|visual|audio|multi_modal_projector|mm_projector"),
    "position tables that the model computes": re.compile(r"inv_freq$|(cos|sin)_cached$|(^|\.)position_ids$"),
    "scales of activations or the KV cache": re.compile(
        r"[._](input|output|activation)_(global_)?(scale|zero_point)$|\.(q|k|v|kv|prob)_(scale|zero_point)$"
        r"|_proj\.[kv]_bias$|\.[kv]_cache\.scale$|\.qscale_act$"
    ),
}
PLAIN_FLOATS = ("F64", "F32", "F16", "BF16")
DAMAGED = "holds NaN or infinity, so the checkpoint is damaged. Download or save it again"
KEEP_EVERY_ELEMENT = (loading.MergeModulelist, loading.Concatenate, loading.Chunk, loading.Transpose)


@dataclass(frozen=True)
class Entry:
    key: str
    source: Source
    pattern: str | None
    """The conversion rule that matched its name."""


class Inventory:
    """Names come from transformers' own conversion rules, so any layout that it loads is understood."""

    def __init__(self, name: str, sources: dict[str, Source], model: Any) -> None:
        self.name, self.wanted = name, model.state_dict()
        rules = get_model_conversion_mapping(model)
        renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
        converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]
        self.rule_of = {pattern: rule for rule in converters for pattern in rule.source_patterns}
        self.entries: dict[str, list[Entry]] = defaultdict(list)
        """What each of the model's weights is made from, in order."""
        self.set_aside: Counter[str] = Counter()
        """How many tensors have no place, by reason."""
        strays = []
        for key in sorted(sources, key=loading.dot_natural_key):
            target, pattern = loading.rename_source_key(
                key, renamings, converters, model.base_model_prefix, self.wanted
            )
            if target not in self.wanted and key in self.wanted:
                target, pattern = key, None
            if target in self.wanted:
                self.entries[target].append(Entry(key, sources[key], pattern))
            elif reason := _why_unused(model, key, target, sources[key]):
                self.set_aside[reason] += 1
            else:
                strays.append(key)
        self._require_unpacked()
        missing = self._missing(model)
        if missing and strays:
            raise LesionError(
                f"{name} stores {len(strays)} tensors under names that transformers does not know for this model, such "
                f"as {strays[0]}, and lacks {min(missing)}. It was written for other software: use the checkpoint "
                "that it was made from, or the vllm engine if it is quantized."
            )
        require_present(name, missing)
        if strays:
            raise LesionError(
                f"{name} holds {len(strays)} tensors that its model has no use for, such as {strays[0]}, so scores "
                "without them could be wrong. Its config.json does not describe these weights, or their "
                "quantization: restore the one that came with them, or save the model again without the extra tensors."
            )
        self._require_shapes()

    @property
    def sources(self) -> dict[str, Source]:
        return {entry.key: entry.source for entries in self.entries.values() for entry in entries}

    def _for_text(self) -> dict[str, list[Entry]]:
        return {target: entries for target, entries in self.entries.items() if not is_other_modality(target)}

    def _made_with(self, target: str) -> list[str]:
        """The weights that come from the same tensors: one rule may split them."""
        pattern = self.entries[target][0].pattern
        if pattern is None:
            return [target]
        parts = self.rule_of[pattern].target_patterns
        return [name for part in parts if (name := target.replace(parts[0], part)) in self.wanted]

    def _require_unpacked(self) -> None:
        for target, entries in self._for_text().items():
            for entry in entries if self.wanted[target].is_floating_point() else ():
                if isinstance(entry.source, Stored) and entry.source.kind not in PLAIN_FLOATS:
                    raise LesionError(
                        f"{self.name} stores {entry.key} as {entry.source.kind}, with no scales that lesion knows how "
                        "to apply. Restore the `quantization_config` in its config.json, or use its unquantized parent."
                    )

    def _missing(self, model: Any) -> list[str]:
        made = {name for target in self.entries for name in self._made_with(target)}
        for tied in model.get_expanded_tied_weights_keys(all_submodels=True).items():
            if made.intersection(tied):
                made.update(tied)
        optional = model._keys_to_ignore_on_load_missing or ()
        absent = (name for name in self.wanted if name not in made and not is_other_modality(name))
        return [name for name in absent if not any(re.search(each, name) for each in optional)]

    def _require_shapes(self) -> None:
        for target, entries in self._for_text().items():
            pattern = entries[0].pattern
            if pattern is None:
                fits = [entry.source.shape for entry in entries] == [self.wanted[target].shape]
            elif all(type(step) in KEEP_EVERY_ELEMENT for step in self.rule_of[pattern].operations):
                stored = sum(entry.source.shape.numel() for entry in entries)
                fits = stored == sum(self.wanted[name].numel() for name in self._made_with(target))
            else:
                continue
            if not fits:
                raise misshapen(self.name, target)


def _why_unused(model: Any, key: str, target: str, source: Source) -> str | None:
    for reason, pattern in NOT_FOR_SCORING.items():
        if pattern.search(key):
            return reason
    config, layer = model.config.get_text_config(), re.search(r"layers\.(\d+)\.", key)
    extra = getattr(config, "num_nextn_predict_layers", None) or getattr(config, "num_mtp_layers", None)
    if layer and extra and 0 <= int(layer[1]) - config.num_hidden_layers < extra:
        return "multi-token prediction"
    if any(re.search(pattern, target) for pattern in model._keys_to_ignore_on_load_unexpected or ()):
        return "declared unused by the architecture"
    if key.endswith("bias") and not source.read().float().any():  # Command A+ has these
        return "biases of zero"
    return None


def require_present(model: str, missing: Iterable[str]) -> None:
    # transformers would fill these at random and go on.
    if names := [name for name in missing if not is_other_modality(name)]:
        raise LesionError(f"{model} lacks {len(names)} weights, such as {min(names)}. Download or save it again.")


def misshapen(model: str, weight: str) -> LesionError:
    return LesionError(
        f"{model} stores {weight} in another size than its config.json gives, or only a part of it. Restore the "
        "config.json that came with the weights, or download or save the model again."
    )


@torch.no_grad()
def require_finite(model: str, weights: Iterable[tuple[str, Tensor]]) -> None:
    for name, weight in weights:
        if weight.is_meta or weight.element_size() < 2 or is_other_modality(name):
            continue
        # The sum is quick, and can only err towards a false alarm. A bias of -inf is a way to turn an expert off.
        if not weight.sum().isfinite() and (weight.isnan().any() or (weight.ndim > 1 and weight.isinf().any())):
            overflow = weight.dtype == torch.float16 and not weight.isnan().any()
            cause = "is too large for float16. Use bfloat16 or float32" if overflow else DAMAGED
            raise LesionError(f"The weight {name} of {model} {cause}.")
