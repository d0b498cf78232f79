"""Routing, token by token. L MoE layers, T tokens, k experts for each."""

from dataclasses import dataclass

import numpy as np

from lesion.core.requests import Floats, Ints


@dataclass(frozen=True)
class Routed:
    """Of some texts, end to end."""

    experts: Ints
    """[L, T, k]. The number of experts stands for "none"."""
    weights: Floats
    """[L, T, k]: what the model multiplies each expert's output by."""

    def shares(self, row: int) -> Floats:
        """[T, k]: the parts of each token's gate weight in one layer, as the atlas counts them."""
        return self.weights[row] / self.weights[row].sum(-1, keepdims=True, dtype=np.float64).clip(min=1e-30)
