from dataclasses import dataclass, field

from lesion.core.conditions import Operator
from lesion.core.experts import ExpertSet


@dataclass(frozen=True)
class Attribution:
    """Which estimate of single experts' effects an engine is asked for."""

    operator: Operator = "mask"
    under: ExpertSet = field(default_factory=dict)
    """Experts that are ablated throughout. For one of these, the estimate is the effect of restoring it."""
    quick: bool = False
    """Take one backward pass, not five, and ignore what a mask does to tokens that never selected the expert."""
    largest_slope: float = 6.0
    """In a quick estimate, the most that one token counts for. A few tokens have slopes in the hundreds."""
