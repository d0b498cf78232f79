"""Judge the conditions of one domain in one pass."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from math import sqrt

import numpy as np

from lesion.analysis.band import band_interval, narrowing, rank_p
from lesion.analysis.effects import AxisScores, parallel_items
from lesion.analysis.intervals import ALPHA
from lesion.analysis.rules import CLAIMS, OPEN, Bools, Evidence
from lesion.records.verdict import Effect, Judgement, Outcome
from lesion.study.schema import Rules

OTHER_THRESHOLDS = {"1/4": 1 / 4, "1/2": 1 / 2}
FEWEST_DRAWS = 2


class View:
    """The intervals of some conditions on every axis, in one unit and at one level."""

    def __init__(
        self, axes: Mapping[str, AxisScores], conditions: Sequence[str], rules: Rules, alpha: float = ALPHA
    ) -> None:
        self.axes, self.rules, self.alpha = axes, rules, alpha
        self.intervals = {axis: scores.intervals(conditions, alpha) for axis, scores in axes.items()}

    def evidence(self, condition: str, own: Sequence[str], draws: Sequence[str]) -> Evidence:
        mean, low, high = np.array([intervals[condition] for intervals in self.intervals.values()]).T
        random = np.stack([scores.effects(draws) for scores in self.axes.values()])
        return Evidence(
            mean,
            low,
            high,
            random[:, np.isfinite(random).all(0)],  # on a part of the items, some draws have none
            np.array([axis in own for axis in self.axes]),
            np.array([scores.room for scores in self.axes.values()]),
            self.rules.selectivity,
            self.rules.band,
            self.alpha,
            np.array([narrowing(scores.differences(draws)) for scores in self.axes.values()]),
        )

    def effects(self, condition: str, draws: Sequence[str]) -> dict[str, Effect]:
        """On each axis, and beside the random sets if there are any."""
        plain = {}
        for axis, scores in self.axes.items():
            mean, low, high = self.intervals[axis][condition]
            plain[axis] = Effect(effect=mean, ci=(low, high), from_failures=scores.from_failures(condition))
        if not draws:
            return plain
        found = self.evidence(condition, (), draws)
        lows, highs = found.excess_bounds
        random_sets_harm = found.null_mean > found.margin_of(found.random)
        return {
            axis: Effect(
                effect=each.effect,
                ci=each.ci,
                null_mean=found.null_mean[at],
                null_band=found.band[at],
                excess=found.excess[at],
                excess_ci=(lows[at], highs[at]),
                null_multiple=each.effect / found.null_mean[at] if random_sets_harm[at] else None,
                from_failures=each.from_failures,
            )
            for at, (axis, each) in enumerate(plain.items())
        }


class Judge:
    def __init__(
        self, axes: Mapping[str, AxisScores], conditions: Sequence[str], rules: Rules, tests: int, noise: float = 0.0
    ) -> None:
        """`tests` is the number of families or steps to correct for, and `noise` the engine's for one token."""
        self.axes, self.rules, self.noise = axes, rules, noise
        self.stuck = {axis: scores.stuck(rules.floor_margin, rules.least_changed) for axis, scores in axes.items()}
        self.main, self.corrected = View(axes, conditions, rules), View(axes, conditions, rules, ALPHA / tests)
        self.units: dict[str, View] = {}
        if not any(scores.accuracy for scores in axes.values()):
            per_byte = {axis: scores.rescaled(scores.tokens / scores.size) for axis, scores in axes.items()}
            self.units["byte"] = View(per_byte, conditions, rules)
            if parallel := parallel_items(list(axes.values())):
                per_passage = {axis: scores.rescaled(scores.tokens, parallel) for axis, scores in axes.items()}
                self.units["passage"] = View(per_passage, conditions, rules)

    def __call__(self, condition: str, own: Sequence[str], draws: Sequence[str], fair: bool = True) -> Judgement:
        """`fair` is false where the family is so large that the draws hold most of it."""
        found, effects = self.main.evidence(condition, own, draws), self.main.effects(condition, draws)
        others = [axis for axis in self.axes if axis not in own]
        weakest = min(own, key=lambda axis: effects[axis].effect)
        worst = max(others, key=lambda axis: effects[axis].effect)
        at, off_excess = list(self.axes).index(weakest), found.excess[~found.own]
        reason = self._uninformative(own, others) if fair else "every random set of its shape holds half of the family"
        outcome: Outcome = "uninformative" if reason else found.outcome
        corrected: Outcome = "uninformative" if reason else self.corrected.evidence(condition, own, draws).outcome
        items, noise = len(self.axes[weakest].ids), self._noise(self.axes[weakest])
        views = {unit: view.evidence(condition, own, draws) for unit, view in self.units.items()}

        def named(chosen: Bools) -> list[str]:
            """The other axes that it marks, the most harmed first."""
            return [others[index] for index in np.argsort(-off_excess, kind="stable") if chosen[index]]

        return Judgement(
            outcome=outcome,
            on_axes=list(own),
            on_axis=weakest,
            on_target=effects[weakest].effect,
            on_target_ci=effects[weakest].ci,
            on_excess=found.excess[found.own].min(),
            null_band=found.band[at],
            null_band_ci=band_interval(
                found.random[at], self.rules.band, narrowing(self.axes[weakest].differences(draws))
            ),
            null_quantile=np.quantile(found.random[at], 1 - ALPHA / 2),
            null_p=max(map(rank_p, found.random[found.own], found.mean[found.own])),
            null_effects=found.random[at].tolist(),
            over_null=found.over_null.item(),
            worst_off_target=effects[worst].effect,
            worst_off_axis=worst,
            worst_off_target_ci=effects[worst].ci,
            worst_off_upper=found.high[~found.own].max(),
            worst_off_excess=off_excess.max(),
            worst_excess_axis=others[off_excess.argmax()],
            effects=effects,
            point_rule=found.point_rule.item(),
            ci_rule=found.ci_rule.item(),
            excess_rule=found.excess_rule.item(),
            entangled_with=named(found.harmed),
            deciding_axes=[] if reason else named(_deciding(found)),
            no_room=named(~found.has_room),
            sturdier_axes=self._sturdier(found, effects, own),
            dissents=not reason and found.dissents,
            corrected_outcome=corrected,
            survives_correction=outcome in CLAIMS and corrected == outcome,
            uninformative_because=reason,
            items=items,
            items_to_settle=found.items_to_settle(items) if outcome in OPEN else None,
            numerical_noise=noise,
            within_noise=noise is not None and not reason and _tips(found, noise),
            by_unit={unit: each.outcome for unit, each in views.items() if each.random.shape[1] >= FEWEST_DRAWS},
            by_threshold={name: replace(found, selectivity=other).outcome for name, other in OTHER_THRESHOLDS.items()},
        )

    def _uninformative(self, own: Sequence[str], others: Sequence[str]) -> str | None:
        blocked = [axis for axis in own if self.stuck[axis]]
        if not blocked and all(self.stuck[axis] for axis in others):
            blocked = list(others)
        return "; ".join(f"{axis}: {self.stuck[axis]}" for axis in blocked) or None

    def _noise(self, scores: AxisScores) -> float | None:
        """Two standard errors of a difference between two noisy means."""
        if scores.accuracy:
            return None
        return 2 * self.noise * sqrt(2 * float((1 / scores.tokens).sum())) / len(scores.ids)

    def _sturdier(self, found: Evidence, effects: Mapping[str, Effect], own: Sequence[str]) -> list[str]:
        """Axes that lose as many times their random damage as would fail the rule, were all axes equally frail."""
        multiples = [multiple for axis in own if (multiple := effects[axis].null_multiple) is not None]
        if len(multiples) < len(own) or not (found.point_rule or (found.over_null and found.excess_rule)):
            return []
        allowed = 1 + self.rules.selectivity * (min(multiples) - 1)
        return [
            axis
            for axis, each in effects.items()
            if axis not in own and each.null_multiple and each.ci[0] > allowed * each.effect / each.null_multiple
        ]


def _deciding(found: Evidence) -> Bools:
    """[O]: the axes that alone stand between a family and a claim."""
    spared = found.spared & found.has_room
    kept = found.own.copy()
    kept[~found.own] = spared
    if found.outcome not in CLAIMS and spared.any() and found.among(kept).outcome in CLAIMS:
        return ~spared
    return np.zeros_like(spared)


def _tips(found: Evidence, noise: float) -> bool:
    """Whether moving the on-target effect, or the others, by this much changes the outcome or one of the rules."""
    shifts = noise * np.stack([found.own, ~found.own]).astype(float)
    shifts = np.concatenate([shifts, -shifts])
    moved = replace(found, mean=found.mean + shifts, low=found.low + shifts, high=found.high + shifts)
    return any((getattr(moved, key) != getattr(found, key)).any() for key in ("outcomes", "point_rule", "ci_rule"))
