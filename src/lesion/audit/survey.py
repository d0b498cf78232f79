"""All that is measured before registration, on atlas text only: routing, critical experts and the causal atlas."""

from collections.abc import Sequence

import numpy as np

from lesion.core.attribution import Attribution
from lesion.core.conditions import BASELINE, OPERATORS, Condition
from lesion.core.experts import from_pairs, pairs
from lesion.core.hashing import generator
from lesion.core.requests import Floats
from lesion.execution.comparison import Block
from lesion.execution.executor import Executor
from lesion.execution.run import Run
from lesion.families import screen
from lesion.families.methods import METHODS
from lesion.metrics.cases import Case
from lesion.records.registration import Candidate, CausalCheck
from lesion.records.run import RedoneAtlas
from lesion.store.arrays import write_arrays
from lesion.store.documents import write_record
from lesion.store.folder import atlas_hash
from lesion.study.section import ATLAS

Expert = tuple[int, int]


def map_routing(executor: Executor, run: Run) -> None:
    if run.folder.atlas.exists():
        return
    texts, axes, engine = run.atlas_texts, run.atlas_axes, executor.engine
    with executor.progress.stage("Atlas", sum(map(len, texts))) as advance:
        traffic = engine.observe(texts, advance)
    measures = {name: values for name, values in vars(traffic).items() if values is not None}
    labels = np.array([axes.index(case.axis) for case in run.atlas_cases])
    narrow = {name: values.astype(np.int32 if name == "counts" else np.float32) for name, values in measures.items()}
    write_arrays(run.folder.atlas, {"axes": np.array(axes), "labels": labels, **narrow})
    _note_if_redone(run)


def _note_if_redone(run: Run) -> None:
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
    run.survey = run.survey.model_copy(update={"critical": from_pairs(suspects), "critical_candidates": candidates})


def map_causes(executor: Executor, run: Run) -> None:
    """Write the causal atlas, if the method reads it."""
    if METHODS[run.study.families.method].needs != "effect":
        return
    exact = run.study.families.estimate == "exact"
    if not run.folder.causal.exists():
        effect = _exact_effects(executor, run) if exact else _estimated_effects(executor, run)
        write_arrays(run.folder.causal, {"effect": effect.astype(np.float32)})
        _note_if_redone(run)
    if not run.is_registered:
        check = CausalCheck(estimate="exact") if exact else _check_estimate(executor, run)
        run.survey = run.survey.model_copy(update={"causal": check})


def _everyone(run: Run) -> list[Expert]:
    return [(layer, expert) for layer in run.record.layout.layers for expert in range(run.record.layout.experts)]


def _exact_effects(executor: Executor, run: Run) -> Floats:
    effects = ablate_alone(executor, run, "causal_atlas", _everyone(run), run.atlas_cases)
    return effects.T.reshape(len(run.atlas_cases), -1, run.record.layout.experts)


def _estimated_effects(executor: Executor, run: Run) -> Floats:
    texts, engine = run.atlas_texts, executor.engine
    with executor.progress.stage("Causal atlas", sum(map(len, texts))) as advance:
        return engine.attribute(texts, Attribution(run.study.operator), advance)


def _check_estimate(executor: Executor, run: Run) -> CausalCheck:
    everyone, critical, atlas = _everyone(run), pairs(run.survey.critical), run.folder.load_atlas()
    ordinary = [index for index, expert in enumerate(everyone) if expert not in critical]
    checked = generator(run.study.seed, "causal check").permutation(ordinary)[: run.study.families.checked_experts]
    real = ablate_alone(executor, run, "causal_check", [everyone[index] for index in checked], run.atlas_cases)
    exact = np.stack([real[:, atlas.labels == axis].mean(1) for axis in range(len(atlas.axes))])  # [axis, checked]

    def agreement(guess: Floats) -> float | None:
        from scipy.stats import spearmanr

        guess = guess.reshape(len(guess), -1)[:, checked]
        return float(spearmanr(guess.ravel(), exact.ravel()).statistic) if np.ptp(guess) and np.ptp(exact) else None

    return CausalCheck(
        estimate="fast",
        checked_experts=len(checked),
        spearman=agreement(atlas.effect),
        mass_spearman=agreement(atlas.share(tied=False)),
    )
