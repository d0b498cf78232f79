"""A family's verdict over its passes, and what flips it."""

from collections.abc import Mapping
from itertools import product
from typing import TypeVar

from lesion.analysis.rules import CLAIMS, FAILED
from lesion.records.verdict import Judgement, PassResult, VerdictName

Passes = Mapping[str, PassResult]
Judged = TypeVar("Judged", bound=Judgement)


def informative(passes: Mapping[str, Judged]) -> dict[str, Judged]:
    return {name: result for name, result in passes.items() if result.outcome != "uninformative"}


def speaks_against(result: Judgement) -> bool:
    return result.outcome in FAILED or result.dissents


def is_replicated(passes: Passes) -> bool:
    """Whether two informative passes share no item."""
    passes = informative(passes)
    return any(set(passes) - {name, *result.shares_items_with} for name, result in passes.items())


def verdict(passes: Mapping[str, Judgement], replicated: bool) -> VerdictName:
    passes = informative(passes)
    outcomes = {result.outcome for result in passes.values()}
    if not outcomes & set(CLAIMS):
        return "not_modular" if outcomes & set(FAILED) else "inconclusive"
    if any(map(speaks_against, passes.values())):
        return "fragile"
    if outcomes == {"modular"} and replicated and all(each.survives_correction for each in passes.values()):
        return "robust"
    return "modular" if "modular" in outcomes else "specific"


def flips(passes: Passes) -> set[str]:
    results = list(informative(passes).values())
    found = _between_passes(results)
    for result in results:
        if len({result.point_rule, result.ci_rule, result.over_null and result.excess_rule}) > 1:
            found.add("rule")
        if result.deciding_axes:
            found.add("comparison axis")
        if result.outcome in CLAIMS and not result.survives_correction:
            found.add("correction")
        for kind, others in (("unit", result.by_unit), ("threshold", result.by_threshold)):
            if any(other != result.outcome and {other, result.outcome} & set(CLAIMS) for other in others.values()):
                found.add(kind)
    return found


def _between_passes(results: list[PassResult]) -> set[str]:
    holding = [result for result in results if result.point_rule or result.outcome in CLAIMS]
    failing = [result for result in results if speaks_against(result)]
    differences = {
        tuple(key for key in ("corpus", "metric") if getattr(first, key) != getattr(second, key))
        for first, second in product(holding, failing)
    }
    # A pair that differs in both is explained by any pair that differs in one.
    alone = {keys[0] for keys in differences if len(keys) == 1}
    return alone or {" or ".join(keys) or "sample" for keys in differences}
