"""Where each axis is routed.

N texts, A axes, L layers, E experts.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations

import numpy as np
from numpy.typing import NDArray

from lesion.core.experts import ExpertSet, Layout, from_pairs
from lesion.core.requests import Floats, Ints


@dataclass(frozen=True)
class Atlas:
    axes: list[str]
    layout: Layout
    labels: Ints
    """[N]: each text's axis."""
    measures: dict[str, Floats]
    """`mass`, and where known `counts`, `peak`, `saliency` and `effect`, each [N, L, E]."""

    def total(self, measure: str) -> Floats:
        """[A, L, E]."""
        values = self.measures[measure]
        members = (self.labels == np.arange(len(self.axes))[:, None]).astype(np.float64)  # [A, N]
        return (members @ values.reshape(len(values), -1)).reshape(-1, *values.shape[1:])

    def relabelled(self, labels: Ints) -> "Atlas":
        """A label of -1 leaves a text out."""
        return replace(self, labels=labels)

    @cached_property
    def mass(self) -> Floats:
        return self.total("mass")

    @property
    def effect(self) -> Floats:
        return self.total("effect") / np.bincount(self.labels[self.labels >= 0])[:, None, None]

    def share(self, tied: bool) -> Floats:
        """[A, L, E] within each layer, or [A, 1, E] over all layers."""
        return normalized(self.mass.sum(1, keepdims=True) if tied else self.mass)

    def lift(self, tied: bool) -> Floats:
        share = self.share(tied)
        return share / share.mean(0).clip(min=1e-300)

    def core(self, tied: bool) -> NDArray[np.bool_]:
        """Experts above the uniform share on every axis."""
        return np.asarray((self.share(tied) > 1 / self.layout.experts).all(0))

    def members(self, experts: ExpertSet) -> NDArray[np.bool_]:
        """[L, E]."""
        table = np.zeros((len(self.layout.layers), self.layout.experts), bool)
        for layer, members in experts.items():
            table[self.layout.layers.index(layer), members] = True
        return table

    def as_set(self, table: NDArray[np.bool_]) -> ExpertSet:
        rows, experts = np.broadcast_to(table, self.mass.shape[1:]).nonzero()
        return from_pairs((self.layout.layers[row], int(expert)) for row, expert in zip(rows, experts, strict=True))

    def mass_of(self, axes: Sequence[str]) -> Floats:
        """[L, E], summing to 1, with each of these axes counting alike."""
        mass = self.mass[[self.axes.index(axis) for axis in axes]]
        return (mass / mass.sum((1, 2), keepdims=True)).mean(0)

    def load(self, axes: Sequence[str], experts: ExpertSet) -> float:
        """The part of these axes' mass that these experts carry."""
        return float(self.mass_of(axes)[self.members(experts)].sum())


def normalized(mass: Floats) -> Floats:
    return mass / mass.sum(-1, keepdims=True).clip(min=1e-300)


def ranking(scores: Floats) -> Ints:
    """Highest first; ties go to the lower expert number."""
    return np.argsort(-scores, axis=-1, kind="stable")


def top_half_jaccard(share: Floats) -> Floats:
    """[..., A, E] to [..., A, A]."""
    half = share.shape[-1] // 2
    top = (ranking(share).argsort(-1) < half).astype(np.float64)
    both = top @ top.swapaxes(-1, -2)
    return both / (2 * half - both)


def by_pair(axes: Sequence[str], matrix: Floats) -> dict[str, float | None]:
    values = {f"{axes[i]}|{axes[j]}": float(matrix[i, j]) for i, j in combinations(range(len(axes)), 2)}
    return {pair: value if np.isfinite(value) else None for pair, value in values.items()}
