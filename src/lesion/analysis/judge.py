"""Judge the conditions of one domain in one pass."""

from collections.abc import Mapping, Sequence
from math import sqrt
from typing import Any

from lesion.analysis import rules
from lesion.analysis.effects import AxisScores, parallel_items
from lesion.analysis.intervals import ALPHA, Interval

OTHER_THRESHOLDS = {"1/4": 1 / 4, "1/2": 1 / 2}


class View:
    """The intervals of some conditions on every axis, in one unit and at one level."""

    def __init__(self, axes: Mapping[str, AxisScores], conditions: Sequence[str], alpha: float = ALPHA) -> None:
        self.axes = axes
        self.intervals = {axis: scores.intervals(conditions, alpha) for axis, scores in axes.items()}

    def split(self, condition: str, own: str) -> tuple[Interval, dict[str, Interval]]:
        found = {axis: intervals[condition] for axis, intervals in self.intervals.items()}
        return found.pop(own), found

    def outcome(self, condition: str, own: str, band: float, selectivity: float) -> str:
        on, off = self.split(condition, own)
        return rules.outcome(on, band, list(off.values()), selectivity)


class Judge:
    def __init__(
        self,
        axes: Mapping[str, AxisScores],
        conditions: Sequence[str],
        settings: Mapping[str, Any],
        families: int,
        noise: float,
    ) -> None:
        """`settings` are the registered rules, `families` the number tested, and `noise` the engine's for one token."""
        self.axes, self.families, self.noise, self.selectivity = axes, families, noise, settings["selectivity"]
        self.stuck = {axis: s.stuck(settings["floor_margin"], settings["least_changed"]) for axis, s in axes.items()}
        self.main, self.corrected = View(axes, conditions), View(axes, conditions, ALPHA / families)
        self.units: dict[str, View] = {}
        if not any(scores.accuracy for scores in axes.values()):
            self.units["byte"] = View({axis: s.rescaled(s.tokens / s.size) for axis, s in axes.items()}, conditions)
            if parallel := parallel_items(list(axes.values())):
                self.units["passage"] = View(
                    {axis: s.rescaled(s.tokens, parallel) for axis, s in axes.items()}, conditions
                )

    def __call__(self, condition: str, own: str, nulls: Sequence[str]) -> dict[str, Any]:
        scores, selectivity = self.axes[own], self.selectivity
        on, off = self.main.split(condition, own)
        null_effects = scores.effects(nulls)
        band, worst = rules.null_band(null_effects), max(off, key=lambda axis: off[axis].mean)
        upper = max(other.high for other in off.values())
        reason = self._uninformative(own)
        outcome = "uninformative" if reason else rules.outcome(on, band, list(off.values()), selectivity)
        corrected = self.corrected.outcome(
            condition, own, rules.corrected_band(null_effects, self.families), selectivity
        )
        margins = [on.mean - band, on.low - band, on.mean * selectivity - off[worst].mean, on.low * selectivity - upper]
        # Two standard errors of a difference between two noisy means.
        noise = (
            None if scores.accuracy else 2 * self.noise * sqrt(2 * float((1 / scores.tokens).sum())) / len(scores.ids)
        )
        needed = (
            rules.items_to_settle(on, band, list(off.values()), selectivity, len(scores.ids))
            if outcome in rules.OPEN
            else None
        )
        return {
            "outcome": outcome,
            "on_target": on.mean,
            "on_target_ci": [on.low, on.high],
            **rules.describe_null(null_effects, on.mean),
            "worst_off_target": off[worst].mean,
            "worst_off_axis": worst,
            "worst_off_target_ci": [off[worst].low, off[worst].high],
            "worst_off_upper": upper,
            "point_rule": rules.passes(on.mean, band, off[worst].mean, selectivity),
            "ci_rule": rules.passes(on.low, band, upper, selectivity),
            "survives_correction": outcome == corrected == "modular",
            "uninformative_because": reason,
            "items": len(scores.ids),
            "items_to_settle": needed,
            "numerical_noise": noise,
            "within_noise": noise is not None and min(map(abs, margins)) <= noise,
            "by_unit": {
                unit: view.outcome(condition, own, rules.null_band(view.axes[own].effects(nulls)), selectivity)
                for unit, view in self.units.items()
            },
            "by_threshold": {
                name: self.main.outcome(condition, own, band, other) for name, other in OTHER_THRESHOLDS.items()
            },
        }

    def _uninformative(self, own: str) -> str | None:
        if self.stuck[own]:
            return f"{own}: {self.stuck[own]}"
        others = {axis: reason for axis, reason in self.stuck.items() if axis != own}
        return "; ".join(f"{axis}: {reason}" for axis, reason in others.items()) if all(others.values()) else None
