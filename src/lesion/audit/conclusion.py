"""From the registration and the stored scores to the verdict. Needs no model."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from lesion.analysis import rules
from lesion.analysis.judge import Judge
from lesion.analysis.separation import separation
from lesion.audit.design import LOAD_MATCHED, Comparison, comparisons, load_comparisons
from lesion.audit.gather import Gathered
from lesion.audit.registration import family_name
from lesion.audit.stored import load_atlas
from lesion.core.conditions import BASELINE
from lesion.core.experts import from_json
from lesion.families import atlas as routing
from lesion.families import nulls
from lesion.families.atlas import Atlas
from lesion.families.selector import overlap
from lesion.store.folder import RunFolder
from lesion.study.schema import Study

ITEMS_TO_PUBLISH = 80


def conclude(folder: RunFolder) -> dict[str, Any]:
    registration = folder.registered()
    study, atlas = Study(**registration["study"]), load_atlas(folder)
    gathered = Gathered(folder.scores, registration, registration["hash"])
    families = {
        axis: {"verdict": "", "flips": [], **notes, "passes": {}}
        for axis, notes in registration["family_notes"].items()
    }
    result: dict[str, Any] = {
        "registration": registration["hash"],
        "model": registration["model"],
        "operator": registration["operator"],
        "rules": registration["rules"],
        "families": families,
        "critical": registration["critical"],
        "passes": {name: {} for name in study.passes},
        "negative_controls": {},
        "outliers": [],
    }
    for comparison in comparisons(study, registration):
        _judge(study, registration, gathered, comparison, result)
    _add_load_matched(study, registration, folder, atlas, families)
    for family in families.values():
        family["verdict"], family["flips"] = rules.verdict(family["passes"])
    sizes = [axis["items"] for axes in result["passes"].values() for axis in axes.values()]
    result["too_small_to_publish"] = min(sizes) < ITEMS_TO_PUBLISH
    result["atlas"] = routing.describe(atlas) | {
        "separation": separation(atlas, study.domains, study.seed),
        "family_overlap": overlap({axis: from_json(experts) for axis, experts in registration["families"].items()}),
        "causal": registration["causal"],
    }
    replicates = {seed: conclude(folder.replicate(seed))["families"] for seed in study.seeds}
    for axis, family in families.items():
        family["by_seed"] = {study.seed: family["verdict"]} | {
            seed: each[axis]["verdict"] for seed, each in replicates.items()
        }
        family["flips"] += ["seed"] * (len(set(family["by_seed"].values())) > 1)
    return result


def _judge(
    study: Study, registration: Mapping[str, Any], gathered: Gathered, comparison: Comparison, result: dict[str, Any]
) -> None:
    name, labels = comparison.pass_name, [condition.name for condition in comparison.conditions]
    axes = {axis: gathered.axis(name, axis, labels) for axis in comparison.axes}
    judge = Judge(axes, list(comparison.subjects), registration["rules"], len(study.tested), gathered.noise)
    null_sets = dict.fromkeys(tuple(registration["null_of"][subject]) for subject in comparison.subjects)
    for axis, scores in axes.items():
        summary, baseline = registration["items"][name][axis], float(scores.scores[BASELINE.name].mean())
        effects = {}
        for subject, (mean, low, high) in judge.main.intervals[axis].items():
            random = scores.effects(registration["null_of"][subject])
            effects[subject] = {
                "effect": mean,
                "ci": [low, high],
                "null_mean": float(np.mean(random)),
                "null_band": rules.null_band(random),
            }
        result["passes"][name][axis] = {
            **{key: summary[key] for key in ("metric", "unit", "items", "groups", "cut", "left_out")},
            "source": study.passes[name].source(axis).label,
            "baseline": baseline,
            "effects": effects,
            "failure_rates": gathered.failure_rates(name, axis)
            if summary["metric"] != "choice" and scores.accuracy
            else None,
        }
        for draws in () if scores.accuracy else null_sets:
            random = scores.effects(draws)
            for index in nulls.gross_outliers(random, study.controls.critical_nats):
                result["outliers"].append({"pass": name, "axis": axis, "draw": draws[index], "effect": random[index]})
    for subject, own in comparison.subjects.items():
        if own in axes:
            summary, measured = registration["items"][name][own], result["passes"][name][own]
            judged = judge(subject, own, registration["null_of"][subject])
            judged |= {key: summary[key] for key in ("metric", "unit", "corpus")} | {"operator": study.operator}
            judged |= {"baseline": measured["baseline"], "ablated": float(axes[own].scores[subject].mean())}
            if not axes[own].accuracy:
                judged |= {f"{key}_perplexity": float(np.exp(min(judged[key], 700))) for key in ("baseline", "ablated")}
            if subject == family_name(own):
                result["families"][own]["passes"][name] = judged
            else:
                result["negative_controls"].setdefault(own, {})[name] = judged


def _add_load_matched(
    study: Study, registration: Mapping[str, Any], folder: RunFolder, atlas: Atlas, families: dict[str, Any]
) -> None:
    gathered = Gathered(folder.control(LOAD_MATCHED), registration, registration["hash"])
    for comparison in load_comparisons(study, registration):
        axis, draws = comparison.axes[0], comparison.conditions[1:]
        scores = gathered.axis(comparison.pass_name, axis, [condition.name for condition in comparison.conditions])
        effects, judged = scores.effects([draw.name for draw in draws]), families[axis]["passes"][comparison.pass_name]
        mass, wanted = float(np.mean([atlas.load(axis, draw.experts) for draw in draws])), families[axis]["mass"]
        judged["load_matched"] = {
            "band": rules.null_band(effects),
            "effects": effects,
            "beaten": judged["on_target_ci"][0] > rules.null_band(effects),
            "mass": mass,
            "matched": abs(mass - wanted) <= nulls.LOAD_TOLERANCE * wanted,
            "size": float(np.mean([sum(map(len, draw.experts.values())) for draw in draws])),
        }
