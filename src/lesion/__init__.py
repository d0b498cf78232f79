"""Test whether the experts of a Mixture-of-Experts language model form real modules."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from lesion.core.errors import LesionError, RunError

if TYPE_CHECKING:
    from lesion.api import Audit, compare, load, run
    from lesion.metrics.registry import add_metric
    from lesion.routing.contexts import inject, mask
    from lesion.routing.recording import record
    from lesion.study.schema import Study
    from lesion.tools.nll import nll

__version__ = "0.2.0"
__all__ = [
    "Audit",
    "LesionError",
    "RunError",
    "Study",
    "add_metric",
    "compare",
    "inject",
    "load",
    "mask",
    "nll",
    "record",
    "run",
]

# Imported on first use, so that `lesion --help` and reading results never wait for torch.
_HOMES = {
    **dict.fromkeys(["Audit", "compare", "load", "run"], "lesion.api"),
    **dict.fromkeys(["inject", "mask"], "lesion.routing.contexts"),
    "record": "lesion.routing.recording",
    "nll": "lesion.tools.nll",
    "add_metric": "lesion.metrics.registry",
    "Study": "lesion.study.schema",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'lesion' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return __all__
