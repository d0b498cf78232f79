"""The first look at a model, on atlas text only: its routing, and its critical experts."""

from collections.abc import Sequence

import numpy as np

from lesion.audit.routing_sample import observe_with_sample
from lesion.core.conditions import BASELINE, OPERATORS, Condition
from lesion.core.experts import from_pairs
from lesion.core.requests import Floats
from lesion.discovery.first_token import first_token_use
from lesion.execution.comparison import Block
from lesion.execution.executor import Executor
from lesion.execution.run import Run
from lesion.families import screen
from lesion.metrics.cases import Case
from lesion.records.registration import Candidate, Survey
from lesion.records.run import RedoneAtlas
from lesion.store.arrays import write_arrays
from lesion.store.documents import write_record
from lesion.store.folder import atlas_hash
from lesion.study.section import ATLAS

Expert = tuple[int, int]


def map_routing(executor: Executor, run: Run) -> None:
    if run.folder.atlas.exists():
        return
    axes = run.atlas_axes
    executor.model.get()  # before the stage's clock starts
    with executor.progress.stage("Atlas", sum(map(len, run.atlas_texts))) as advance:
        traffic = observe_with_sample(executor, run, advance)
    measures = {name: values for name, values in vars(traffic).items() if values is not None}
    labels = np.array([axes.index(case.axis) for case in run.atlas_cases])
    narrow = {name: values.astype(np.int32 if name == "counts" else np.float32) for name, values in measures.items()}
    write_arrays(run.folder.atlas, {"axes": np.array(axes), "labels": labels, **narrow})
    note_if_redone(run)


def note_if_redone(run: Run) -> None:
    """What is registered stands. An atlas mapped again on another path only rounds differently."""
    if run.is_registered:
        registered, redone = run.folder.registered().atlas_hash, atlas_hash(run.folder.load_atlas())
        run.folder.redone_atlas.unlink(missing_ok=True)
        if redone != registered:
            write_record(run.folder.redone_atlas, RedoneAtlas(registered=registered, redone=redone))


def ablate_alone(executor: Executor, run: Run, name: str, experts: Sequence[Expert], cases: Sequence[Case]) -> Floats:
    """[expert, case]: the rise in NLL from ablating each expert by itself."""
    alone = [Condition(f"expert {layer}.{expert}", {layer: [expert]}, run.study.operator) for layer, expert in experts]
    scores = run.folder.control(name)
    block = Block(scores, cases, [BASELINE, *sorted(alone, key=lambda each: min(each.experts))], prune=True)
    executor.sweep(run, name.replace("_", " ").capitalize(), ATLAS, [block])
    table = scores.frame().pivot(index="condition", columns=["axis", "item"], values="score")
    table = table[[(case.axis, case.item.id) for case in cases]]
    return (table.loc[[each.name for each in alone]] - table.loc[BASELINE.name]).to_numpy()


def screen_critical(executor: Executor, run: Run) -> None:
    """Find the experts that alone wreck every axis."""
    controls, axes, atlas = run.study.controls, run.atlas_axes, run.folder.load_atlas()
    if run.is_registered:
        run.survey = Survey(critical=run.folder.registered().critical)
    if run.is_registered or not controls.critical_screen:
        return
    fault = OPERATORS[run.study.operator].fault
    ratios = {(layer, e): ratio for layer, e, ratio in screen.candidates(atlas) if not fault(atlas.layout, [e])}
    effects: dict[Expert, dict[str, float]] = {expert: {} for expert in ratios}
    suspects = list(ratios)
    # Critical means every axis, so one axis is enough to clear most candidates.
    for name, some_axes in (("critical_screen", axes[:1]), ("critical_confirmation", axes[1:])):
        if suspects:
            cases = [case for axis in some_axes for case in run.cases[ATLAS, axis][: screen.ITEMS]]
            by_case = ablate_alone(executor, run, name, suspects, cases)
            by_axis = by_case.reshape(len(suspects), len(some_axes), -1).mean(2)
            for suspect, row in zip(suspects, by_axis.tolist(), strict=True):
                effects[suspect] |= dict(zip(some_axes, row, strict=True))
            suspects = [each for each in suspects if min(effects[each].values()) > controls.critical_nats]
    candidates = [
        Candidate(layer=layer, expert=expert, output_ratio=ratio, effects=effects[layer, expert])
        for (layer, expert), ratio in ratios.items()
    ]
    critical = from_pairs(suspects)
    uses = first_token_use(executor.engine, atlas, run.atlas_texts, critical) if critical else []
    run.survey = Survey(critical=critical, critical_candidates=candidates, critical_use=uses)
