"""What makes one family better than another:

    log(on) - OFF_WEIGHT x hypot(off / (selectivity x on), TOLERATED)
            - SIZE_WEIGHT x log(size) - SHARE_WEIGHT x size / experts

`on` is a soft minimum over the target's axes and `off` a soft maximum over the rest. So a member must add about
SIZE_WEIGHT times what the mean member adds, and more if it does harm elsewhere. The last term matters in small models:
the fewer the experts, the more any one of them changes by chance.
"""

from dataclasses import dataclass

import numpy as np

from lesion.core.requests import Floats, Ints

OFF_WEIGHT, SIZE_WEIGHT, SHARE_WEIGHT = 2.0, 0.12, 2.5
TOLERATED = 0.3
"""Well under this part of what the selectivity rule allows, harm costs little: every expert has some other use."""
SHARPNESS = 4
SMALL_EFFECT, SMALL_SIZE = 0.05, 2
"""Added to the effect and the size, so that the score stays finite."""


@dataclass(frozen=True)
class Objective:
    on_axes: int
    selectivity: float
    experts: int
    """In the whole model."""

    def __call__(self, effects: Floats, size: int | Ints) -> Floats:
        """`effects` is [..., axis], with the target's axes first. Higher is better."""
        harm = effects.clip(min=0)
        on = np.mean((harm[..., : self.on_axes] + SMALL_EFFECT) ** -SHARPNESS, -1) ** (-1 / SHARPNESS)
        off = np.sum(harm[..., self.on_axes :] ** SHARPNESS, -1) ** (1 / SHARPNESS)
        spill = np.hypot(off / (self.selectivity * on), TOLERATED)
        bulk = SIZE_WEIGHT * np.log(size + SMALL_SIZE) + SHARE_WEIGHT * size / self.experts
        return np.log(on) - OFF_WEIGHT * spill - bulk
