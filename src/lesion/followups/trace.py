"""A random draw that is a gross outlier stays in the null. This finds its costliest layer and expert."""

from lesion.core.conditions import Condition
from lesion.core.experts import ExpertSet, in_words
from lesion.execution.executor import Executor
from lesion.execution.run import Run
from lesion.followups.running import conduct
from lesion.records.followup import Experiment, Step
from lesion.records.registration import Registration
from lesion.records.verdict import Outlier, Verdict
from lesion.store.documents import read_record

ITEMS, MOST_DRAWS = 8, 2


def trace_outliers(executor: Executor, run: Run) -> None:
    """The worst draws of the study's own seed, each on the axis that it hurt most."""
    if run is not executor.runs[0]:
        return
    registration, worst = run.folder.registered(), dict[str, Outlier]()
    for outlier in sorted(read_record(run.folder.verdict, Verdict).outliers, key=lambda each: -each.effect):
        worst.setdefault(outlier.draw, outlier)
    plans = [read_record(place / "plan.json", Experiment) for place in run.folder.followups()]
    for outlier in list(worst.values())[:MOST_DRAWS]:
        if any(each.settings == {"draw": outlier.draw, "level": "expert"} for each in plans):
            continue
        parts: list[ExpertSet] = [{layer: members} for layer, members in registration.null_draws[outlier.draw].items()]
        for level in ("layer", "expert"):
            result = conduct(executor, run, _experiment(registration, outlier, level, parts))
            effects = [step.effects[outlier.axis].effect for step in result.steps]
            costliest = parts[effects.index(max(effects))]
            parts = [{layer: [expert]} for layer, members in costliest.items() for expert in members]


def _experiment(registration: Registration, outlier: Outlier, level: str, parts: list[ExpertSet]) -> Experiment:
    conditions = {in_words(part): Condition(in_words(part), part, registration.operator) for part in parts}
    return Experiment(
        kind="trace",
        pass_name=outlier.pass_name,
        axes=[outlier.axis],
        family=None,
        items=ITEMS,
        settings={"draw": outlier.draw, "level": level},
        conditions=conditions,
        steps=[Step(series=level, at=name, condition=name) for name in conditions],
        registration=registration.hash,
    )
