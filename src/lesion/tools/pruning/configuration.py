"""The smaller model's config.json: the source's own, with as little changed as can be."""

import json
import re
from collections.abc import Collection
from typing import Any

import transformers

from lesion.core.errors import LesionError
from lesion.engines.checkpoint import Checkpoint, is_other_modality

EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")
DRAFT_COUNTS = ("num_nextn_predict_layers", "num_mtp_layers", "mtp_num_hidden_layers")
ONE_EXPERT = re.compile(r"experts\\*\.[\d(\[]")
"""In a list of module names or patterns."""


def smaller_config(checkpoint: Checkpoint, experts: int, without_drafts: bool) -> dict[str, Any]:
    if ONE_EXPERT.search(json.dumps(checkpoint.quantization_config, default=str)):
        raise LesionError(
            f"{checkpoint.name} quantizes experts differently by their number, and pruning changes the numbers. "
            "Prune the model that it was made from, and quantize the result."
        )
    with checkpoint.explained():
        path = transformers.utils.cached_file(checkpoint.name, "config.json", revision=checkpoint.commit)
    with open(path, "rb") as stream:
        stored: dict[str, Any] = json.load(stream)
    stored.pop("transformers_weights", None)  # the new weights have the usual names
    _set(stored, checkpoint.config, EXPERT_COUNTS, experts, checkpoint.routers.layout.experts)
    if without_drafts:
        _set(stored, checkpoint.config, DRAFT_COUNTS, 0)
    return stored


def _set(stored: dict[str, Any], loaded: Any, names: Collection[str], new: int, old: int | None = None) -> None:
    """Under the names that the file uses, which other programs read too. Else under transformers' own."""
    values = {name: stored[name] for name in names if name in stored}
    for name, value in (values or {name: vars(loaded).get(name) for name in names}).items():
        if isinstance(value, list) and set(value) == {old}:
            stored[name] = [new] * len(value)
        elif value and old in (None, value):
            stored[name] = new
    for name, part in vars(loaded).items():
        nested = isinstance(part, transformers.PreTrainedConfig) and isinstance(stored.get(name), dict)
        if nested and not is_other_modality(name):
            _set(stored[name], part, names, new, old)
