"""Results as data frames."""

from collections.abc import Iterator, Mapping

import pandas as pd

from lesion.analysis.rules import CLAIMS
from lesion.core.text import counted
from lesion.records.base import Record
from lesion.records.followup import FollowUpResult
from lesion.records.registration import Registration
from lesion.records.verdict import Effect, PassResult, Verdict
from lesion.report import discovery
from lesion.report.results import Results

Row = Mapping[str, object]
ByFamily = Mapping[str, Mapping[str, PassResult]]


def all_tables(results: Results) -> dict[str, pd.DataFrame]:
    """Those that have rows."""
    verdict = results.verdict
    families = {name: family.passes for name, family in verdict.families.items()}
    rows: dict[str, Iterator[Row]] = {
        "verdicts": _verdicts(verdict),
        "passes": _passes(families),
        "members": _members(verdict),
        "flips": _flips(verdict),
        "nulls": _nulls(families),
        "damage": _damage(verdict),
        "negative_controls": _passes(verdict.negative_controls),
        "critical": _critical(results.registration),
        "items": _items(results.registration),
        "failures": _failures(verdict),
        "followups": (row for name, result in results.followups.items() for row in _followup(name, result)),
    }
    if verdict.discovery:
        rows |= {name: iter(each) for name, each in discovery.tables(verdict.discovery).items()}
    frames = {name: pd.DataFrame(list(each)) for name, each in rows.items()}
    return {name: frame for name, frame in frames.items() if len(frame)}


def _fields(record: Record, *names: str) -> dict[str, object]:
    return {name: getattr(record, name) for name in names}


def _effect(each: Effect) -> dict[str, object]:
    return {"effect": each.effect, "low": each.ci[0], "high": each.ci[1]} | _fields(
        each, "null_mean", "null_band", "excess", "null_multiple"
    )


def _each(families: ByFamily) -> Iterator[tuple[dict[str, str], PassResult]]:
    for name, passes in families.items():
        for at, result in passes.items():
            yield {"family": name, "pass": at}, result


def _verdicts(verdict: Verdict) -> Iterator[Row]:
    for name, family in verdict.families.items():
        yield {
            "family": name,
            "verdict": family.verdict,
            "flips_with": ", ".join(family.flips),
            "operator": verdict.operator,
            "experts": family.size,
            **_fields(family, "favouring", "mass", "mean_lift", "stability"),
            **{f"seed {seed}": found for seed, found in family.by_seed.items() if len(family.by_seed) > 1},
        }


def _passes(families: ByFamily) -> Iterator[Row]:
    for place, result in _each(families):
        yield {
            **place,
            **_fields(result, "metric", "operator", "on_target"),
            "low": result.on_target_ci[0],
            "high": result.on_target_ci[1],
            **_fields(result, "null_band", "worst_off_target", "worst_off_axis", "on_excess", "worst_off_excess"),
            **_fields(result, "point_rule", "ci_rule", "excess_rule", "outcome"),
        }


def _members(verdict: Verdict) -> Iterator[Row]:
    """Each group's effect on each of its axes."""
    groups = {name: family.passes for name, family in verdict.families.items() if len(family.axes) > 1}
    for place, result in _each(groups):
        for axis in result.on_axes:
            yield {**place, "axis": axis, **_effect(result.effects[axis])}


def _flips(verdict: Verdict) -> Iterator[Row]:
    for place, result in _each({name: family.passes for name, family in verdict.families.items()}):
        others = {f"per_{unit}": result.by_unit.get(unit) for unit in ("byte", "passage")}
        others |= {f"threshold {label}": outcome for label, outcome in result.by_threshold.items()}
        holds = _fields(result, "point_rule", "ci_rule", "excess_rule") | {"corrected": result.survives_correction}
        holds |= {label: outcome and outcome in CLAIMS for label, outcome in others.items()}
        yield {
            **place,
            "corpus": verdict.passes[place["pass"]][result.on_axis].source,
            "metric": result.metric,
            **(dict.fromkeys(holds) if result.outcome == "uninformative" else holds),
            "deciding_axes": ", ".join(result.deciding_axes) or None,
        }


def _nulls(families: ByFamily) -> Iterator[Row]:
    for place, result in _each(families):
        row = place | _fields(result, "baseline", "ablated", "baseline_perplexity", "ablated_perplexity", "null_band")
        row |= {"band_low": result.null_band_ci[0], "band_high": result.null_band_ci[1]}
        row |= {"null_quantile": result.null_quantile, "p": result.null_p}
        row |= dict.fromkeys(["load_band", "load_beaten", "load_matched"])
        for name, null in result.further_nulls.items():
            label = name.removesuffix("_matched")
            row |= {f"{label}_band": null.band, f"{label}_beaten": null.beaten, f"{label}_matched": null.matched}
        yield row


def _damage(verdict: Verdict) -> Iterator[Row]:
    for name, axes in verdict.passes.items():
        for axis, measured in axes.items():
            for condition, each in measured.effects.items():
                place = {"pass": name, "condition": condition, "axis": axis}
                failures = {} if each.from_failures is None else {"from_failures": each.from_failures}
                yield {**place, "unit": measured.unit, "operator": verdict.operator, **_effect(each), **failures}


def _critical(registration: Registration) -> Iterator[Row]:
    for each in registration.critical_candidates:
        yield {
            **_fields(each, "layer", "expert", "output_ratio"),
            "least_effect": min(each.effects.values()),
            "axes_tested": len(each.effects),
            "critical": each.expert in registration.critical.get(each.layer, []),
        }


def _items(registration: Registration) -> Iterator[Row]:
    for name, axes in registration.items.items():
        for axis, summary in axes.items():
            counts = _fields(summary, "asked", "items", "groups", "tokens", "cut")
            yield {
                "pass": name,
                "axis": axis,
                **counts,
                "left_out": counted(summary.left_out),
                "read_as": summary.read_as,
            }


def _failures(verdict: Verdict) -> Iterator[Row]:
    for name, axes in verdict.passes.items():
        for axis, measured in axes.items():
            for condition, rates in (measured.failure_rates or {}).items():
                yield {"pass": name, "axis": axis, "condition": condition, **dict(rates)}


def _followup(name: str, result: FollowUpResult) -> Iterator[Row]:
    for step in result.steps:
        for axis, each in step.effects.items():
            yield {
                "experiment": name,
                "exploratory": True,
                "family": result.family,
                "pass": result.pass_name,
                "operator": result.operator,
                "series": step.series,
                "at": str(step.at),
                "axis": axis,
                **_effect(each),
                "outcome": step.outcome if axis in result.on_axes else None,
            }


def cell(value: object) -> str:
    """One value as a reader should see it."""
    if value is None or value != value:
        return "–"
    if isinstance(value, bool):
        return "yes" if value else "no"
    return f"{value:z,.{3 if abs(value) < 100 else 0}f}" if isinstance(value, float) else str(value)


def shown(frame: pd.DataFrame) -> list[list[str]]:
    rows = frame.to_dict("records")
    return [[cell(value) for value in row.values()] for row in rows]
