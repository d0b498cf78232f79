"""All that is measured before registration, on atlas text only: routing, critical experts and the causal atlas."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from lesion.audit.bench import Bench
from lesion.audit.inputs import Inputs
from lesion.audit.stored import load_atlas
from lesion.audit.sweep import Block, sweep
from lesion.core.attribution import Attribution
from lesion.core.conditions import BASELINE, Condition
from lesion.core.experts import ExpertSet, from_pairs, pairs
from lesion.core.hashing import generator
from lesion.core.requests import Floats
from lesion.families import screen
from lesion.metrics.cases import Case
from lesion.store.folder import write_arrays
from lesion.study.section import ATLAS

SCREEN_ITEMS = 8
Expert = tuple[int, int]


def map_routing(bench: Bench, inputs: Inputs) -> None:
    if inputs.folder.atlas.exists():
        return
    texts, axes, engine = inputs.atlas_texts(), inputs.study.axes_of(ATLAS), bench.engine
    with bench.progress.stage("Atlas", sum(map(len, texts))) as advance:
        traffic = engine.observe(texts, advance)
    measures = {name: values for name, values in vars(traffic).items() if values is not None}
    labels = np.repeat(np.arange(len(axes)), [len(inputs.cases[ATLAS, axis]) for axis in axes])
    narrow = {name: values.astype(np.int32 if name == "counts" else np.float32) for name, values in measures.items()}
    write_arrays(inputs.folder.atlas, {"axes": np.array(axes), "labels": labels, **narrow})


def ablate_alone(bench: Bench, inputs: Inputs, name: str, experts: Sequence[Expert], cases: Sequence[Case]) -> Floats:
    """[expert, case]: the rise in NLL from ablating each expert by itself."""
    alone = [
        Condition(f"expert {layer}.{expert}", {layer: [expert]}, inputs.study.operator) for layer, expert in experts
    ]
    scores = inputs.folder.control(name)
    block = Block(scores, cases, [BASELINE, *sorted(alone, key=lambda each: min(each.experts))], prune=True)
    sweep(bench, name.replace("_", " ").capitalize(), ATLAS, [block])
    table = scores.frame().pivot(index="condition", columns=["axis", "item"], values="score")
    table = table[[(case.axis, case.item.id) for case in cases]]
    return (table.loc[[each.name for each in alone]] - table.loc[BASELINE.name]).to_numpy()


def screen_critical(bench: Bench, inputs: Inputs) -> tuple[ExpertSet, list[dict[str, Any]]]:
    """Experts that alone wreck every axis, and the evidence on each candidate."""
    controls, axes = inputs.study.controls, inputs.study.axes_of(ATLAS)
    found = screen.candidates(load_atlas(inputs.folder)) if controls.critical_screen else []
    found = [each for each in found if not bench.checkpoint.routers.layout.mask_fault([each[1]])]
    effects: dict[Expert, dict[str, float]] = {(layer, expert): {} for layer, expert, _ in found}
    suspects = list(effects)
    # Critical means every axis, so one axis is enough to clear most candidates.
    for name, some_axes in (("critical_screen", axes[:1]), ("critical_confirmation", axes[1:])):
        if suspects:
            cases = [case for axis in some_axes for case in inputs.cases[ATLAS, axis][:SCREEN_ITEMS]]
            by_axis = (
                ablate_alone(bench, inputs, name, suspects, cases).reshape(len(suspects), len(some_axes), -1).mean(2)
            )
            for suspect, row in zip(suspects, by_axis.tolist(), strict=True):
                effects[suspect] |= dict(zip(some_axes, row, strict=True))
            suspects = [each for each in suspects if min(effects[each].values()) > controls.critical_nats]
    evidence = [
        {"layer": layer, "expert": expert, "output_ratio": ratio, "effects": effects[layer, expert]}
        for layer, expert, ratio in found
    ]
    return from_pairs(suspects), evidence


def map_causes(bench: Bench, inputs: Inputs, critical: ExpertSet) -> dict[str, Any]:
    """Write the causal atlas, and say how well it agrees with real ablations."""
    study, folder, layout = inputs.study, inputs.folder, bench.checkpoint.routers.layout
    cases = [case for axis in study.axes_of(ATLAS) for case in inputs.cases[ATLAS, axis]]
    everyone = [(layer, expert) for layer in layout.layers for expert in range(layout.experts)]
    if study.families.estimate == "exact":
        effect = ablate_alone(bench, inputs, "causal_atlas", everyone, cases).T.reshape(len(cases), -1, layout.experts)
        bench.team.lead(lambda: write_arrays(folder.causal, {"effect": effect.astype(np.float32)}))
        return {"estimate": "exact"}

    def estimate() -> None:
        if not folder.causal.exists():
            texts, engine = inputs.atlas_texts(), bench.engine
            with bench.progress.stage("Causal atlas", sum(map(len, texts))) as advance:
                write_arrays(
                    folder.causal,
                    {"effect": engine.attribute(texts, Attribution(study.operator), advance).astype(np.float32)},
                )

    bench.team.lead(estimate)
    excluded = pairs(critical)
    ordinary = [index for index, expert in enumerate(everyone) if expert not in excluded]
    checked = generator(study.seed, "causal check").permutation(ordinary)[: study.families.checked_experts]
    real = ablate_alone(bench, inputs, "causal_check", [everyone[index] for index in checked], cases)
    atlas = load_atlas(folder)
    exact = np.stack([real[:, atlas.labels == axis].mean(1) for axis in range(len(atlas.axes))])  # [A, checked]
    guesses = {"spearman": atlas.effect, "mass_spearman": atlas.share(tied=False)}
    agreement = {name: spearman(guess.reshape(len(guess), -1)[:, checked], exact) for name, guess in guesses.items()}
    return {"estimate": "fast", "checked_experts": len(checked), **agreement}


def spearman(first: Floats, second: Floats) -> float | None:
    from scipy.stats import spearmanr

    return float(spearmanr(first.ravel(), second.ravel()).statistic) if np.ptp(first) and np.ptp(second) else None
