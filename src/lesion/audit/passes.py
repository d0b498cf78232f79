"""Every family's result in every pass."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from math import exp

import numpy as np

from lesion.analysis.band import BANDS, gross_outliers
from lesion.analysis.effects import AxisScores
from lesion.analysis.judge import Judge
from lesion.audit.plan import Part, family_name, plan
from lesion.core.experts import size_of
from lesion.execution.gathered import Gathered
from lesion.families.atlas import Atlas
from lesion.items.roles import marks
from lesion.items.stored import load_items
from lesion.records.registration import Registration
from lesion.records.verdict import AxisResult, Judgement, NullResult, Outlier, PassResult
from lesion.store.folder import RunFolder

LOAD_TOLERANCE = 0.1
LARGEST_EXPONENT = 700


@dataclass
class JudgedPasses:
    families: dict[str, dict[str, PassResult]]
    """By family and pass, as are the negative controls."""
    axes: dict[str, dict[str, AxisResult]]
    negative_controls: dict[str, dict[str, PassResult]] = field(default_factory=dict)
    outliers: list[Outlier] = field(default_factory=list)


def judge_passes(folder: RunFolder) -> JudgedPasses:
    registration = folder.registered()
    parts = plan(registration.study, registration)
    stores = {part.scores(folder) for part in parts}
    gathered = {scores: Gathered(scores, registration, registration.hash) for scores in stores}
    judged = JudgedPasses({name: {} for name in registration.families}, {})
    sharing, atlas = _passes_sharing_items(folder, registration), folder.load_atlas()
    for part in parts:
        scores = gathered[part.scores(folder)]
        if part.null:
            _add_further_null(judged, part, scores.axes(part.comparison), registration, atlas)
        else:
            _add_tests(judged, part, scores, registration, sharing)
    return judged


def _add_tests(
    judged: JudgedPasses,
    part: Part,
    gathered: Gathered,
    registration: Registration,
    sharing: Mapping[tuple[str, str], list[str]],
) -> None:
    comparison, name, axes = part.comparison, part.comparison.pass_name, gathered.axes(part.comparison)
    judge = Judge(axes, list(part.targets), registration.rules, len(registration.families), gathered.noise)
    effects = {each: judge.main.effects(each, comparison.null_for(each)[0]) for each in part.targets}
    for axis, scores in axes.items():
        summary = registration.items[name][axis]
        judged.axes.setdefault(name, {})[axis] = AxisResult(
            **summary.model_dump(include={"metric", "unit", "items", "groups", "cut", "left_out"}),
            source=registration.study.passes[name].source(axis).label,
            baseline=scores.baseline,
            effects={condition: by_axis[axis] for condition, by_axis in effects.items()},
            failure_rates=gathered.failure_rates(name, axis),
        )
        judged.outliers.extend(_outliers(part, axis, scores, registration.study.controls.critical_nats))
    for condition, target in part.targets.items():
        own = [axis for axis in registration.targets[target] if axis in axes]
        if 0 < len(own) < len(axes):
            judgement = judge(condition, own, *comparison.null_for(condition))
            results = judged.families if condition == family_name(target) else judged.negative_controls
            result = _pass_result(judgement, condition, name, axes, registration, sharing[target, name])
            results.setdefault(target, {})[name] = result


def _pass_result(
    judgement: Judgement,
    condition: str,
    name: str,
    axes: Mapping[str, AxisScores],
    registration: Registration,
    sharing: list[str],
) -> PassResult:
    summary, scores = registration.items[name][judgement.on_axis], axes[judgement.on_axis]
    ablated = float(scores.scores[condition].mean())
    available = [size for axis in axes if (size := registration.items[name][axis].available) is not None]

    def perplexity(nll: float) -> float | None:
        return None if scores.accuracy else exp(min(nll, LARGEST_EXPONENT))

    return PassResult(
        **dict(judgement),
        metric=summary.metric,
        unit=summary.unit,
        corpus=summary.corpus,
        operator=registration.operator,
        baseline=scores.baseline,
        ablated=ablated,
        baseline_perplexity=perplexity(scores.baseline),
        ablated_perplexity=perplexity(ablated),
        items_available=min(available, default=None),
        shares_items_with=sharing,
    )


def _outliers(part: Part, axis: str, scores: AxisScores, least: float) -> Iterator[Outlier]:
    if scores.accuracy:
        return
    for draws in dict.fromkeys(map(tuple, part.comparison.draws_of.values())):
        effects = scores.effects(draws)
        for index in gross_outliers(effects, least):
            yield Outlier(pass_name=part.comparison.pass_name, axis=axis, draw=draws[index], effect=effects[index])


def _add_further_null(
    judged: JudgedPasses, part: Part, axes: Mapping[str, AxisScores], registration: Registration, atlas: Atlas
) -> None:
    comparison, (target,) = part.comparison, part.targets.values()
    result = judged.families[target].get(comparison.pass_name)
    if result is None or part.null is None:
        return
    effects = {axis: scores.effects(list(comparison.conditions)) for axis, scores in axes.items()}
    bands = {axis: float(BANDS[registration.rules.band](each)) for axis, each in effects.items()}
    closest = min(axes, key=lambda axis: result.effects[axis].ci[0] - bands[axis])
    own, draws = registration.targets[target], [each.experts for each in comparison.conditions.values()]
    mass, wanted = np.mean([atlas.load(own, draw) for draw in draws]), atlas.load(own, registration.families[target])
    result.further_nulls[part.null] = NullResult(
        band=bands[closest],
        effects=effects[closest].tolist(),
        beaten=result.effects[closest].ci[0] > max(bands[closest], 0),
        mass=float(mass),
        matched=bool(abs(mass - wanted) <= LOAD_TOLERANCE * wanted),
        size=sum(map(size_of, draws)) / len(draws),
    )


def _passes_sharing_items(folder: RunFolder, registration: Registration) -> dict[tuple[str, str], list[str]]:
    """For each family and pass, the other passes that have some of the same text on its axes."""
    items, passes = load_items(folder), registration.study.passes
    sharing = {}
    for target, axes in registration.targets.items():
        texts = {
            name: {mark for axis in axes for item in items.get((name, axis), []) for mark in marks(item)}
            for name in passes
        }
        for name in passes:
            sharing[target, name] = [other for other in passes if other != name and texts[name] & texts[other]]
    return sharing
