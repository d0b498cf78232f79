"""The two rules, a pass's outcome, and the verdict across passes."""

from collections.abc import Mapping, Sequence
from itertools import product
from math import ceil, sqrt
from typing import Any

import numpy as np
from scipy.special import nctdtrit, stdtrit

from lesion.analysis.intervals import ALPHA, Interval

OPEN = ("inconclusive", "boundary")
FAILED = ("entangled", "within_null")


def null_band(effects: Sequence[float]) -> float:
    return float(np.mean(effects) + 2 * np.std(effects, ddof=1))


def describe_null(effects: Sequence[float], on_target: float) -> dict[str, Any]:
    count, mean, spread = len(effects), float(np.mean(effects)), float(np.std(effects, ddof=1))
    bounds = [nctdtrit(count - 1, 2 * sqrt(count), level) / sqrt(count) for level in (ALPHA / 2, 1 - ALPHA / 2)]
    return {
        "null_band": null_band(effects),
        "null_band_ci": [mean + float(bound) * spread for bound in bounds],  # if the draws are normal
        "null_quantile": float(np.quantile(effects, 0.975)),
        "null_p": (1 + sum(effect >= on_target for effect in effects)) / (1 + count),
        "null_effects": list(effects),
    }


def corrected_band(effects: Sequence[float], families: int) -> float:
    """Where one more draw would fall, allowing for so few draws and for testing several families."""
    count = len(effects)
    factor = stdtrit(count - 1, 1 - ALPHA / 2 / families) * sqrt(1 + 1 / count)
    return float(np.mean(effects) + max(2, factor) * np.std(effects, ddof=1))


def passes(on_target: float, band: float, worst_off_target: float, selectivity: float = 1 / 3) -> bool:
    """The point rule on means. The CI rule is the same on the lower on-target and upper off-target bounds."""
    return on_target > max(band, 0) and worst_off_target <= on_target * selectivity


def outcome(on: Interval, band: float, off: Sequence[Interval], selectivity: float) -> str:
    if passes(on.low, band, max(other.high for other in off), selectivity):
        return "modular"
    if passes(on.mean, band, max(other.mean for other in off), selectivity):
        return "boundary"
    if on.high <= band:
        return "within_null"
    if on.low > band and any(other.low > on.high * selectivity for other in off):
        return "entangled"
    return "inconclusive"


def items_to_settle(on: Interval, band: float, off: Sequence[Interval], selectivity: float, items: int) -> int | None:
    """About how many items an axis would close an open outcome, if the estimates held. None past 1,000 times more."""
    for growth in np.geomspace(1.05, 1000, 140):
        width = growth**-0.5
        if outcome(on.scaled(width), band, [other.scaled(width) for other in off], selectivity) not in OPEN:
            return ceil(items * growth)
    return None


def verdict(results: Mapping[str, Mapping[str, Any]]) -> tuple[str, list[str]]:
    """The verdict over a family's passes, and what flips it."""
    informative = [result for result in results.values() if result["outcome"] != "uninformative"]
    outcomes = {result["outcome"] for result in informative}
    flips = {"rule"} if "boundary" in outcomes else set()
    holding = [result for result in informative if result["point_rule"]]
    failing = [result for result in informative if result["outcome"] in FAILED]
    differences = {tuple(key for key in ("corpus", "metric") if a[key] != b[key]) for a, b in product(holding, failing)}
    # A pair that differs in both is explained by any pair that differs in one.
    flips |= {keys[0] for keys in differences if len(keys) == 1} or {
        " or ".join(keys) or "sample" for keys in differences
    }
    for result in informative:
        for kind, key in (("unit", "by_unit"), ("threshold", "by_threshold")):
            if any((other == "modular") != (result["outcome"] == "modular") for other in result[key].values()):
                flips.add(kind)
    if outcomes == {"modular"} and len({(result["corpus"], result["metric"]) for result in informative}) > 1:
        name = "robust"
    elif "boundary" in outcomes or ("modular" in outcomes and failing):
        name = "fragile"
    else:
        name = "modular" if "modular" in outcomes else "not_modular" if failing else "inconclusive"
    return name, sorted(flips)
