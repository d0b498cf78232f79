from dataclasses import dataclass

from lesion.core.conditions import Operator


@dataclass(frozen=True)
class Attribution:
    """Which estimate of single experts' effects an engine is asked for."""

    operator: Operator = "mask"
