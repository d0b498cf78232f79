"""Results as data frames."""

from collections.abc import Iterator, Mapping
from typing import Any

import pandas as pd

from lesion.core.text import counted
from lesion.report.results import Results

Row = dict[str, Any]


def all_tables(results: Results) -> dict[str, pd.DataFrame]:
    """Those that have rows."""
    verdict = results.verdict
    families = {axis: family["passes"] for axis, family in verdict["families"].items()}
    rows = {
        "verdicts": _verdicts(verdict),
        "passes": _passes(families),
        "flips": _flips(verdict),
        "nulls": _nulls(verdict),
        "damage": _damage(verdict),
        "negative_controls": _passes(verdict["negative_controls"]),
        "critical": _critical(results.registration),
        "items": _items(results.registration),
        "failures": _failures(verdict),
        "followups": (row for name, result in results.followups.items() for row in followup_rows(name, result)),
    }
    frames = {name: pd.DataFrame(list(each)) for name, each in rows.items()}
    return {name: frame for name, frame in frames.items() if len(frame)}


def _verdicts(verdict: Mapping[str, Any]) -> Iterator[Row]:
    for axis, family in verdict["families"].items():
        seeds = {f"seed {seed}": name for seed, name in family["by_seed"].items() if len(family["by_seed"]) > 1}
        yield {
            "family": axis,
            "verdict": family["verdict"],
            "flips_with": ", ".join(family["flips"]),
            "operator": verdict["operator"],
            "experts": family["size"],
            **{key: family.get(key) for key in ("favouring", "mass", "mean_lift", "stability")},
            **seeds,
        }


def _passes(families: Mapping[str, Any]) -> Iterator[Row]:
    for axis, passes in families.items():
        for name, result in passes.items():
            yield {
                "family": axis,
                "pass": name,
                **{key: result[key] for key in ("metric", "operator", "on_target")},
                **dict(zip(("low", "high"), result["on_target_ci"], strict=True)),
                **{
                    key: result[key]
                    for key in ("null_band", "worst_off_target", "worst_off_axis", "point_rule", "ci_rule", "outcome")
                },
            }


def _flips(verdict: Mapping[str, Any]) -> Iterator[Row]:
    for axis, family in verdict["families"].items():
        for name, result in family["passes"].items():
            others = {f"per_{unit}": result["by_unit"].get(unit) for unit in ("byte", "passage")}
            others |= {f"threshold {label}": outcome for label, outcome in result["by_threshold"].items()}
            holds = {
                "point_rule": result["point_rule"],
                "ci_rule": result["ci_rule"],
                "corrected": result["survives_correction"],
            }
            holds |= {label: outcome and outcome == "modular" for label, outcome in others.items()}
            place = {
                "family": axis,
                "pass": name,
                "corpus": verdict["passes"][name][axis]["source"],
                "metric": result["metric"],
            }
            yield place | (dict.fromkeys(holds) if result["outcome"] == "uninformative" else holds)


def _nulls(verdict: Mapping[str, Any]) -> Iterator[Row]:
    for axis, family in verdict["families"].items():
        for name, result in family["passes"].items():
            load = result.get("load_matched", {})
            yield {
                "family": axis,
                "pass": name,
                **{
                    key: result.get(key)
                    for key in ("baseline", "ablated", "baseline_perplexity", "ablated_perplexity", "null_band")
                },
                **dict(zip(("band_low", "band_high"), result["null_band_ci"], strict=True)),
                "null_quantile": result["null_quantile"],
                "p": result["null_p"],
                **{
                    label: load.get(key)
                    for label, key in (("load_band", "band"), ("load_beaten", "beaten"), ("load_matched", "matched"))
                },
            }


def _damage(verdict: Mapping[str, Any]) -> Iterator[Row]:
    for name, axes in verdict["passes"].items():
        for axis, measured in axes.items():
            for condition, each in measured["effects"].items():
                bounds = dict(zip(("low", "high"), each["ci"], strict=True))
                place = {
                    "pass": name,
                    "condition": condition,
                    "axis": axis,
                    "unit": measured["unit"],
                    "operator": verdict["operator"],
                }
                yield place | {
                    "effect": each["effect"],
                    **bounds,
                    "null_mean": each["null_mean"],
                    "null_band": each["null_band"],
                }


def _critical(registration: Mapping[str, Any]) -> Iterator[Row]:
    for each in registration["critical_candidates"]:
        critical = each["expert"] in registration["critical"].get(str(each["layer"]), [])
        effects = {"least_effect": min(each["effects"].values()), "axes_tested": len(each["effects"])}
        yield {key: each[key] for key in ("layer", "expert", "output_ratio")} | effects | {"critical": critical}


def _items(registration: Mapping[str, Any]) -> Iterator[Row]:
    for name, axes in registration["items"].items():
        for axis, summary in axes.items():
            counts = {key: summary[key] for key in ("asked", "items", "groups", "tokens", "cut")}
            yield {"pass": name, "axis": axis, **counts, "left_out": counted(summary["left_out"])}


def _failures(verdict: Mapping[str, Any]) -> Iterator[Row]:
    for name, axes in verdict["passes"].items():
        for axis, measured in axes.items():
            for condition, rates in (measured["failure_rates"] or {}).items():
                yield {"pass": name, "axis": axis, "condition": condition, **rates}


def followup_rows(name: str, result: Mapping[str, Any]) -> Iterator[Row]:
    for step in result["steps"]:
        for axis, each in step["effects"].items():
            yield {
                "experiment": name,
                "exploratory": True,
                **{key: result[key] for key in ("family", "pass", "operator")},
                "series": step["series"],
                "at": str(step["at"]),
                "axis": axis,
                "effect": each["effect"],
                **dict(zip(("low", "high"), each["ci"], strict=True)),
                "null_band": each.get("null_band"),
                "outcome": step["outcome"] if axis == result["family"] else None,
            }


def cell(value: Any) -> str:
    """One value as a reader should see it."""
    if value is None or value != value:
        return "–"
    if isinstance(value, bool):
        return "yes" if value else "no"
    return f"{value:z,.{3 if abs(value) < 100 else 0}f}" if isinstance(value, float) else str(value)


def shown(frame: pd.DataFrame) -> list[list[str]]:
    rows = frame.to_dict("records")
    return [[cell(value) for value in row.values()] for row in rows]
