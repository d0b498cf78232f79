"""Runs side by side."""

from collections.abc import Sequence
from typing import Any

from lesion.core.errors import LesionError
from lesion.core.experts import from_json
from lesion.families.selector import jaccard
from lesion.store.files import read_document
from lesion.store.folder import RunFolder

SHOWN = (
    "outcome",
    "on_target",
    "on_target_ci",
    "null_band",
    "worst_off_target",
    "worst_off_axis",
    "point_rule",
    "ci_rule",
)


def compare_runs(folders: Sequence[RunFolder]) -> dict[str, Any]:
    """Each list has an entry for each run, in order, and None where a run lacks the family or pass."""
    if len(folders) < 2:
        raise LesionError("Name at least two run folders to compare.")
    verdicts = [read_document(folder.require(folder.verdict))["families"] for folder in folders]
    registrations = [folder.registered() for folder in folders]
    settings = [_settings(each) for each in registrations]
    families: dict[str, dict[str, Any]] = {}
    flipped = []
    for axis in dict.fromkeys(axis for verdict in verdicts for axis in verdict):
        found = [verdict.get(axis) for verdict in verdicts]
        experts = [from_json(each["families"][axis]) if axis in each["families"] else None for each in registrations]
        first = next(each for each in experts if each)
        passes = {
            name: [
                {key: each["passes"][name][key] for key in SHOWN} if each and name in each["passes"] else None
                for each in found
            ]
            for name in dict.fromkeys(name for each in found if each for name in each["passes"])
        }
        families[axis] = {
            "verdict": [each and each["verdict"] for each in found],
            "overlap_with_first": [each and jaccard(first, each) for each in experts],
            "passes": passes,
        }
        changes: list[tuple[str | None, str, list[Any]]] = [(None, "verdict", families[axis]["verdict"])]
        for name, results in passes.items():
            changes += [
                (name, key, [each and each[key] for each in results]) for key in ("outcome", "point_rule", "ci_rule")
            ]
        flipped += [
            {"family": axis, "pass": name, "what": what, "values": values}
            for name, what, values in changes
            if len(set(values) - {None}) > 1
        ]
    return {
        "runs": [str(folder.path) for folder in folders],
        "differences": {
            key: [each[key] for each in settings]
            for key in settings[0]
            if any(each[key] != settings[0][key] for each in settings)
        },
        "same_items": all(_items(each) == _items(registrations[0]) for each in registrations),
        "families": families,
        "flipped": flipped,
    }


def _settings(registration: dict[str, Any]) -> dict[str, Any]:
    study = registration["study"]
    chosen = {key: study["families"][key] for key in ("method", "scope", "size", "layers")}
    return registration["model"] | {"seed": study["seed"], "operator": study["operator"]} | chosen | study["rules"]


def _items(registration: dict[str, Any]) -> dict[Any, Any]:
    return {
        (name, axis): each["fingerprints"]
        for name, axes in registration["items"].items()
        for axis, each in axes.items()
    }
