"""An experiment that was not registered, and its result from stored scores. Needs no model."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from lesion.analysis import rules
from lesion.analysis.judge import Judge, View
from lesion.audit.gather import Gathered
from lesion.core.conditions import BASELINE, Condition
from lesion.store.files import read_document
from lesion.store.scores import Scores

FULL_EFFECT = 0.9


@dataclass
class Experiment:
    kind: str
    pass_name: str
    axes: list[str]
    family: str | None
    items: int | None = None
    """The first so many of each axis."""
    settings: dict[str, Any] = field(default_factory=dict)
    conditions: dict[str, Condition] = field(default_factory=dict)
    steps: list[dict[str, Any]] = field(default_factory=list)

    def add(
        self, series: str, position: Any, condition: Condition, nulls: list[Condition], judged: bool = False
    ) -> None:
        self.conditions |= {each.name: each for each in (condition, *nulls)}
        names = [each.name for each in nulls]
        self.steps.append(
            {"series": series, "at": position, "condition": condition.name, "nulls": names, "judged": judged}
        )


def evaluate(place: Path, registration: Mapping[str, Any]) -> dict[str, Any]:
    plan = read_document(place / "plan.json")
    name, own = plan["pass_name"], plan["family"]
    gathered = Gathered(Scores(place / "scores"), registration, plan["hash"])
    axes = {
        axis: gathered.axis(name, axis, [BASELINE.name, *plan["conditions"]], plan["items"]) for axis in plan["axes"]
    }
    subjects = [step["condition"] for step in plan["steps"]]
    judged = any(step["judged"] for step in plan["steps"])
    judge = Judge(axes, subjects, registration["rules"], len(subjects), gathered.noise) if judged else None
    view = judge.main if judge else View(axes, subjects)
    steps = []
    for step in plan["steps"]:
        effects = {}
        for axis, scores in axes.items():
            mean, low, high = view.intervals[axis][step["condition"]]
            effects[axis] = {"effect": mean, "ci": [low, high]}
            if step["nulls"]:
                random = scores.effects(step["nulls"])
                effects[axis] |= {"null_mean": float(np.mean(random)), "null_band": rules.null_band(random)}
        outcome = judge(step["condition"], own, step["nulls"])["outcome"] if judge and step["judged"] else None
        steps.append({"series": step["series"], "at": step["at"], "outcome": outcome, "effects": effects})
    described = {
        "kind": plan["kind"],
        "exploratory": True,
        "family": own,
        "pass": name,
        "unit": registration["items"][name][plan["axes"][0]]["unit"],
        "items": min(len(scores.ids) for scores in axes.values()),
        "operator": plan["conditions"][subjects[0]]["operator"],
        "settings": plan["settings"],
    }
    modular = [step["at"] for step in steps if step["outcome"] == "modular"]
    if plan["kind"] == "dose":
        described["smallest_modular"] = min(modular, default=None)
        # Beyond its real size, a family gains only what random experts would add.
        curve = {step["at"]: step["effects"][own] for step in steps if step["series"] == "family"}
        excess = {size: each["effect"] - each["null_mean"] for size, each in curve.items()}
        full = [size for size in curve if excess[size] >= FULL_EFFECT * max(excess.values()) > 0]
        real = any(each["ci"][0] > max(0, each["null_band"]) for each in curve.values())
        described["full_effect_at"] = min(full, default=None) if real else None
    if plan["kind"] == "scan":
        on_target = [(step["at"], step["effects"][own]) for step in steps]
        described["acts_in"] = [at for at, effect in on_target if effect["ci"][0] > max(0, effect.get("null_band", 0))]
    observed = read_document(place / "observed.json") if (place / "observed.json").exists() else {}
    return described | {"steps": steps} | {key: value for key, value in observed.items() if key != "format_version"}
