"""What a checkpoint's configuration says of its quantization."""

import re
from dataclasses import dataclass
from fnmatch import fnmatch
from typing import Any

UNPACKED = ("fp8", "mxfp8", "mxfp4", "modelopt", "compressed-tensors")
MODELOPT = re.compile(r"(W8A16_)?FP8(_PER_CHANNEL_PER_TOKEN|_PB_WO)?|(W4A16_)?NVFP4|MXFP8|MIXED_PRECISION|")
"""The algorithms that can be unpacked. With none, only the KV cache is quantized."""
BITS = {"nvfp4": 4.5, "fp4": 4.25, "int4": 4.25, "w4": 4.25, "mxfp8": 8.25, "fp8": 8.0, "int8": 8.0}
"""For each weight, with its share of the scales."""


@dataclass(frozen=True)
class Quantization:
    settings: dict[str, Any]
    """The `quantization_config` of config.json, or the `quantization` of ModelOpt's hf_quant_config.json."""

    @property
    def method(self) -> str:
        named = str(self.settings.get("quant_method") or "").lower()
        if named.startswith("modelopt") or (not named and "quant_algo" in self.settings):
            return "modelopt"
        return named or "an unnamed method"

    @property
    def label(self) -> str:
        """Such as `fp8` or `compressed-tensors nvfp4-pack-quantized W4A4`."""
        schemes = {
            f"W{group['weights']['num_bits']}A{(group.get('input_activations') or {}).get('num_bits', 16)}"
            for group in self._groups
        }
        return " ".join(filter(None, [self.method, self._algorithm, self.settings.get("format"), *sorted(schemes)]))

    @property
    def can_unpack(self) -> bool:
        rotations = (self.settings.get("transform_config") or {}).get("config_groups", {}).values()
        # A rotation that is not folded into the weights must be applied to activations while the model runs.
        if any(not step["location"].startswith("weight") for group in rotations for step in group["apply"]):
            return False
        return self.method in UNPACKED and (self.method != "modelopt" or bool(MODELOPT.fullmatch(self._algorithm)))

    @property
    def blocks(self) -> list[tuple[int, int]]:
        """The rows and columns that one scale may cover."""
        declared = [self.settings.get("weight_block_size")]
        for weights in (group["weights"] for group in self._groups):
            declared.append(weights.get("block_structure"))
            if (weights.get("group_size") or 0) > 0:
                declared.append((1, weights["group_size"]))
        return [(block[0], block[1]) for block in declared if block] + [(128, 128)]

    def bits(self, module: str, is_expert: bool) -> float | None:
        """An estimate for each weight of one projection, or None if it is stored as it is."""
        spared = ("ignore", "exclude_modules", "modules_to_not_convert", "ignored_layers")
        if any(_matches(pattern, module) for key in spared for pattern in self.settings.get(key) or ()):
            return None
        for group in self._groups:
            targets, weights = group.get("targets") or ["Linear"], group["weights"]
            if any(each == "Linear" or _matches(each, module) or (is_expert and "experts" in each) for each in targets):
                scale_bits = 8 if weights.get("type") == "float" else 16
                size = weights.get("group_size") or 0
                return weights["num_bits"] + (scale_bits / size if size > 0 else 0)
        if self._groups or (self.method == "mxfp4" and not is_expert):
            return None
        if is_expert and self.settings.get("expert_dtype") == "fp4":
            return BITS["fp4"]
        if isinstance(self.settings.get("bits"), int):
            return self.settings["bits"] + 0.25
        return next((bits for name, bits in BITS.items() if name in self.label.lower()), None)

    @property
    def _algorithm(self) -> str:
        return str(self.settings.get("quant_algo") or "").upper()

    @property
    def _groups(self) -> list[dict[str, Any]]:
        groups = (self.settings.get("config_groups") or {}).values()
        return [group for group in groups if isinstance(group, dict) and group.get("weights")]


def _matches(pattern: str, module: str) -> bool:
    if pattern.startswith("re:"):
        return bool(re.match(pattern[3:], module))
    # What comes before `layers` differs between a checkpoint and the loaded model.
    tail = pattern[max(0, pattern.find("layers.")) :]
    return fnmatch(f".{module}.", f"*.{tail}.*")
