"""Sets of experts, and which of them a model can do without."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from numbers import Integral
from typing import Any

from lesion.core.errors import LesionError

ExpertSet = dict[int, list[int]]
"""Sorted expert numbers for each layer, under the model's own layer numbers. No layer is empty."""


@dataclass(frozen=True)
class Layout:
    """The shape of a model's routing."""

    layers: tuple[int, ...]
    experts: int
    active: int
    groups: int = 1
    active_groups: int = 1
    hash_layers: tuple[int, ...] = ()

    def resolve(self, given: Any) -> ExpertSet:
        """Turn `{layer: experts}`, or one list for every MoE layer, into a checked set."""
        by_layer = given if isinstance(given, Mapping) else dict.fromkeys(self.layers, _listed(given))
        found: dict[int, set[int]] = {}
        for key, members in by_layer.items():
            layer = _whole(int(key) if isinstance(key, str) and key.isdecimal() else key, "layer")
            self.require_layer(layer)
            for member in _listed(members):
                expert = _whole(member, "expert")
                if not 0 <= expert < self.experts:
                    raise LesionError(
                        f"Layer {layer} has no expert {expert}. Use numbers from 0 to {self.experts - 1}."
                    )
                found.setdefault(layer, set()).add(expert)
        return {layer: sorted(found[layer]) for layer in sorted(found)}

    def require_layer(self, layer: int) -> None:
        if layer in self.hash_layers:
            reason = "routes by a hash table, where masking is undefined"
        elif layer not in self.layers:
            reason = "is dense or does not exist"
        else:
            return
        raise LesionError(f"Layer {layer} {reason}. Choose among the MoE layers: {spans(self.layers)}.")

    def mask_fault(self, members: Collection[int]) -> str | None:
        """Why one layer could not route exactly without these experts, if it could not."""
        left = self.experts - len(members)
        if left < self.active:
            return f"it leaves {left} of {self.experts} experts, and each token needs {self.active}"
        if self.active_groups < self.groups:
            size = self.experts // self.groups
            lost = Counter(expert // size for expert in members)
            survivors = sorted(size - lost[group] for group in range(self.groups))
            if survivors[0] < min(2, size):
                return "it leaves under 2 experts in a routing group, and groups are ranked by their best two"
            if sum(survivors[: self.active_groups]) < self.active:
                return f"a token could be sent to groups that have under {self.active} experts left"
        return None

    def force_fault(self, members: Collection[int]) -> str | None:
        """Why one layer could not select all these experts at once, if it could not."""
        if len(members) > self.active:
            return f"it forces {len(members)} experts, and each token takes only {self.active}"
        groups = {expert // (self.experts // self.groups) for expert in members}
        if len(groups) > self.active_groups:
            return f"it spans {len(groups)} routing groups, and each token takes only {self.active_groups}"
        return None


def _listed(members: Any) -> list[Any]:
    if isinstance(members, str | bytes) or not isinstance(members, Iterable):
        raise LesionError(f"Expected a list of expert numbers or {{layer: [experts]}}, got {members!r}.")
    return list(members.tolist() if hasattr(members, "tolist") else members)


def _whole(value: Any, what: str) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise LesionError(f"{value!r} is no {what} number. Use whole numbers.")
    return int(value)


def from_json(stored: Mapping[str, list[int]]) -> ExpertSet:
    return dict(sorted((int(layer), members) for layer, members in stored.items()))


def pairs(experts: ExpertSet) -> set[tuple[int, int]]:
    return {(layer, expert) for layer, members in experts.items() for expert in members}


def size_of(experts: ExpertSet) -> int:
    return sum(map(len, experts.values()))


def from_pairs(members: Iterable[tuple[int, int]]) -> ExpertSet:
    experts: ExpertSet = {}
    for layer, expert in sorted(members):
        experts.setdefault(int(layer), []).append(int(expert))
    return experts


def spans(numbers: Iterable[int]) -> str:
    """`[1, 2, 3, 7]` as `1-3, 7`."""
    runs: list[list[int]] = []
    for number in sorted(numbers):
        if runs and number == runs[-1][-1] + 1:
            runs[-1].append(number)
        else:
            runs.append([number])
    return ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)


def in_words(experts: Mapping[Any, Collection[int]]) -> str:
    """`{0: [1, 2], 5: [4]}` as `layer 0, experts 1-2; layer 5, expert 4`."""
    return "; ".join(
        f"layer {layer}, {'experts' if len(members) > 1 else 'expert'} {spans(members)}"
        for layer, members in experts.items()
    )
