"""Where a search may look. Inside this package an expert is one number: its layer's row x E + its index."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from lesion.core.experts import ExpertSet, from_pairs
from lesion.core.requests import Floats
from lesion.families.atlas import Atlas
from lesion.records.discovery import Measurement

Members = frozenset[int]
NOBODY: Members = frozenset()
LEAST_EFFECT = 0.5


@dataclass(frozen=True)
class Target:
    name: str
    domain: str
    on: tuple[str, ...]
    off: tuple[str, ...]

    @property
    def axes(self) -> tuple[str, ...]:
        """The order of every array over a target's axes."""
        return self.on + self.off

    def measurement(self, size: int, by_axis: Floats) -> Measurement:
        effects = dict(zip(self.axes, by_axis.tolist(), strict=True))
        worst = max(self.off, key=effects.__getitem__)
        return Measurement(
            size=size,
            effects=effects,
            on_target=min(effects[axis] for axis in self.on),
            worst_off_target=effects[worst],
            worst_off_axis=worst,
        )


@dataclass(frozen=True)
class Space:
    atlas: Atlas
    lengths: Sequence[int]
    """Tokens in each atlas text."""
    domains: Mapping[str, Sequence[str]]
    critical: ExpertSet = field(default_factory=dict)
    exclude: Sequence[int] = ()
    layers: Sequence[int] | None = None
    max_experts: int | None = None
    """By default an eighth of the model."""
    selectivity: float = 1 / 3
    least_effect: float = LEAST_EFFECT
    """A proposed family must cost its weakest axis this many nats more than random sets do."""
    seed: int = 0

    @cached_property
    def allowed(self) -> NDArray[np.bool_]:
        """[expert]."""
        layout = self.atlas.layout
        table = ~self.atlas.members(self.critical)
        table[:, list(self.exclude)] = False
        table[~np.isin(layout.layers, self.layers or layout.layers)] = False
        return table.ravel()

    @property
    def most(self) -> int:
        return self.max_experts or max(1, len(self.allowed) // 8)

    def target(self, name: str, axes: Sequence[str]) -> Target:
        domain = next(domain for domain, members in self.domains.items() if set(axes) <= set(members))
        return Target(name, domain, tuple(axes), tuple(axis for axis in self.domains[domain] if axis not in axes))

    def texts_of(self, axis: str) -> list[int]:
        return np.flatnonzero(self.atlas.labels == self.atlas.axes.index(axis)).tolist()

    def tokens(self, texts: Iterable[int]) -> int:
        return int(sum(self.lengths[text] for text in texts))

    def load(self, texts: Sequence[int]) -> Floats:
        """[expert]: its share of its layer's gate weight on these texts."""
        mass = self.atlas.measures["mass"][list(texts)].sum(0, dtype=np.float64)
        return (mass / mass.sum(-1, keepdims=True).clip(min=1e-300)).ravel()

    def in_layer_of(self, members: Members, expert: int) -> Members:
        width = self.atlas.layout.experts
        return frozenset(each for each in members if each // width == expert // width)

    def admits(self, members: Members, expert: int) -> bool:
        """Whether one more expert may join."""
        layout = self.atlas.layout
        in_layer = [each % layout.experts for each in (*self.in_layer_of(members, expert), expert)]
        # From half a layer up, random sets of the same shape would mostly be the family itself.
        has_room = len(members) < self.most and len(in_layer) <= max(1, (layout.experts - 1) // 2)
        return bool(self.allowed[expert]) and has_room and not layout.mask_fault(in_layer)

    def first(self, preference: Iterable[int], size: int) -> Members:
        """Up to `size` experts, in order of preference, that can be ablated together."""
        members = NOBODY
        for expert in preference:
            if len(members) >= min(size, self.most):
                break
            if self.admits(members, int(expert)):
                members |= {int(expert)}
        return members

    def place(self, expert: int) -> tuple[int, int]:
        """The model's own layer number, and the index in that layer."""
        row, index = divmod(expert, self.atlas.layout.experts)
        return self.atlas.layout.layers[row], index

    def as_set(self, members: Members) -> ExpertSet:
        return from_pairs(map(self.place, members))
