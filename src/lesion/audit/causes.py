"""The causal atlas: each expert's effect on each atlas text."""

from dataclasses import replace

import numpy as np

from lesion.audit.probe import StoredProbe
from lesion.audit.survey import Expert, ablate_alone, note_if_redone
from lesion.core.attribution import Attribution
from lesion.core.experts import pairs
from lesion.core.hashing import generator
from lesion.core.requests import Floats
from lesion.discovery.causal import check_members
from lesion.execution.executor import Executor
from lesion.execution.run import Run
from lesion.families.atlas import Atlas
from lesion.families.methods import METHODS
from lesion.records.registration import CausalCheck
from lesion.store.arrays import read_arrays, write_arrays


def map_causes(executor: Executor, run: Run) -> None:
    """If the method reads it."""
    folder = run.folder
    if METHODS[run.study.families.method].needs != "effect" or (run.is_registered and folder.causal.exists()):
        return
    if run.study.families.estimate == "exact":
        write_arrays(folder.causal, {"effect": _exact_effects(executor, run).astype(np.float32)})
        check = CausalCheck(estimate="exact")
    else:
        check = _estimate_and_check(executor, run)
    run.survey = run.survey.model_copy(update={"causal": check})
    note_if_redone(run)


def _estimate_and_check(executor: Executor, run: Run) -> CausalCheck:
    """The file keeps the plain `estimate` beside the `effect`, in which ablation has corrected it."""
    folder, study = run.folder, run.study
    stored = read_arrays(folder.causal) if folder.causal.exists() else {}
    if "estimate" not in stored:
        estimate = _estimated_effects(executor, run).astype(np.float32)
        write_arrays(folder.causal, stored := {"effect": estimate, "estimate": estimate})
    atlas = folder.load_atlas()
    atlas = replace(atlas, measures=atlas.measures | {"effect": stored["estimate"]})
    selector, lengths = study.selector(run.survey.critical), [len(text) for text in run.atlas_texts]
    targets = {name: axes for name, axes in study.targets.items() if name not in run.record.inputs.given}
    corrected, members = check_members(
        StoredProbe.of(executor, run), atlas, lengths, lambda each: selector.choose(each, targets), executor.progress
    )
    write_arrays(folder.causal, stored | {"effect": corrected.measures["effect"]})
    return _check_estimate(executor, run, atlas).model_copy(update={"members": members})


def _everyone(run: Run) -> list[Expert]:
    return [(layer, expert) for layer in run.record.layout.layers for expert in range(run.record.layout.experts)]


def _exact_effects(executor: Executor, run: Run) -> Floats:
    effects = ablate_alone(executor, run, "causal_atlas", _everyone(run), run.atlas_cases)
    return effects.T.reshape(len(run.atlas_cases), -1, run.record.layout.experts)


def _estimated_effects(executor: Executor, run: Run) -> Floats:
    texts, engine = run.atlas_texts, executor.engine
    with executor.progress.stage("Causal atlas", sum(map(len, texts))) as advance:
        return engine.attribute(texts, Attribution(run.study.operator), advance)


def _check_estimate(executor: Executor, run: Run, atlas: Atlas) -> CausalCheck:
    everyone, critical = _everyone(run), pairs(run.survey.critical)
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
