"""Conditions as tensors, so that changing the condition changes data and never code."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from lesion.core.conditions import Condition
from lesion.core.experts import Layout


@dataclass(frozen=True)
class LayerEdit:
    """Each table is [R, E + 1], or None where unused.

    R is 1, or a batch's rows or tokens, with a condition for each. The last column stands for "no expert".
    """

    mask: Tensor | None = None
    zero: Tensor | None = None
    inject: Tensor | None = None
    favour: Tensor | None = None

    @property
    def reroutes(self) -> bool:
        return self.mask is not None or self.inject is not None or self.favour is not None

    @property
    def tables(self) -> dict[str, Tensor]:
        return {name: table for name, table in vars(self).items() if table is not None}

    def spread(self, rows: Tensor) -> "LayerEdit":
        """With a row for each token, from [T] rows of this one."""
        return LayerEdit(**{name: table[rows] for name, table in self.tables.items()})


Edits = dict[int, LayerEdit]


def compile_edits(conditions: Sequence[Condition], layout: Layout, device: torch.device) -> Edits:
    """One condition for every row of a batch, or one for each."""
    row_of = {layer: row for row, layer in enumerate(layout.layers)}
    distinct = {id(condition): condition for condition in conditions}
    index_of = {key: index for index, key in enumerate(distinct)}
    owners = [index_of[id(condition)] for condition in conditions]
    tables: dict[int, dict[str, Tensor]] = {}
    for operator in {condition.operator for condition in conditions}:
        table = np.zeros((len(row_of), len(distinct), layout.experts + 1), np.float32 if operator == "favour" else bool)
        touched = set()
        for index, condition in enumerate(distinct.values()):
            for layer, members in condition.experts.items() if condition.operator == operator else ():
                table[row_of[layer], index, members] = condition.strength if operator == "favour" else True
                touched.add(layer)
        on_device = torch.from_numpy(table[:, owners]).to(device)
        for layer in touched:
            tables.setdefault(layer, {})[operator] = on_device[row_of[layer]]
    return {layer: LayerEdit(**parts) for layer, parts in tables.items()}


def per_token(table: Tensor, tokens: int, device: torch.device) -> Tensor:
    """[R, X] as [tokens, X]. Tokens arrive row after row."""
    table = table.to(device)
    return table[:, None].expand(-1, tokens // len(table), -1).flatten(0, 1)
