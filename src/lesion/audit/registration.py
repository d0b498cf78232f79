"""Decide the families and every control, and write them down before the first test."""

import hashlib
from typing import Any

from lesion.audit.stored import load_atlas, selector_for
from lesion.core.conditions import Condition
from lesion.core.experts import ExpertSet, from_pairs, pairs
from lesion.families import nulls
from lesion.families import selector as families
from lesion.families.atlas import Atlas
from lesion.store.files import read_document
from lesion.store.folder import RunFolder
from lesion.study.schema import Study


def family_name(axis: str) -> str:
    return f"family:{axis}"


def shuffled_name(axis: str) -> str:
    return f"shuffled:{axis}"


def atlas_hash(atlas: Atlas) -> str:
    total = hashlib.sha256(atlas.labels.astype("<i8").tobytes())
    for name in sorted(atlas.measures):
        total.update(atlas.measures[name].tobytes())
    return total.hexdigest()


def register(study: Study, folder: RunFolder, given: dict[str, ExpertSet], survey: dict[str, Any]) -> None:
    """`survey` holds the critical experts, and the evidence from the screen and the causal atlas."""
    run, atlas, controls = read_document(folder.run), load_atlas(folder), study.controls
    selector = selector_for(study, survey["critical"])
    chosen = families.choose_families(atlas, selector)
    tested = {axis: given.get(axis) or chosen[axis] for axis in study.tested}
    shuffled = families.shuffled_families(atlas, selector, study.seed) if controls.shuffled else {}
    shuffled = {axis: shuffled[axis] for axis in tested if axis in shuffled}

    subjects = {family_name(axis): each for axis, each in tested.items()}
    subjects |= {shuffled_name(axis): each for axis, each in shuffled.items()}
    draws: dict[str, ExpertSet] = {}
    by_shape: dict[Any, list[str]] = {}
    null_of = {}
    for name, experts in subjects.items():
        shape = (nulls.is_tied(experts, selector), *((layer, len(members)) for layer, members in experts.items()))
        if shape not in by_shape:
            by_shape[shape] = [f"random:{len(draws) + draw}" for draw in range(controls.random_draws)]
            for draw, label in enumerate(by_shape[shape]):
                draws[label] = nulls.size_matched(atlas.layout, experts, selector, study.seed, draw)
        null_of[name] = by_shape[shape]
    load_matched = {
        axis: {
            f"load:{axis}:{draw}": nulls.load_matched(atlas, axis, experts, selector, study.seed, draw)
            for draw in range(controls.load_matched_draws)
        }
        for axis, experts in tested.items()
        if controls.load_matched and axis in atlas.axes
    }
    for label, experts in (subjects | draws).items():
        Condition(label, experts).checked(atlas.layout)

    stable = families.stability(atlas, selector, study.seed)
    notes = {
        axis: {
            "given": axis in given,
            "size": len(pairs(experts)),
            "critical_members": from_pairs(pairs(experts) & pairs(selector.critical)),
            "stability": None if axis in given else stable[axis],
            **(families.profile(atlas, axis, experts, selector.tied) if axis in atlas.axes else {}),
        }
        for axis, experts in tested.items()
    }
    folder.register(
        {
            "model": {"name": run["study"]["model"], **run["inputs"]["model"]},
            "layout": run["layout"],
            "study": run["study"],
            "operator": study.operator,
            "rules": study.rules.model_dump(),
            "atlas_hash": atlas_hash(atlas),
            **survey,
            "families": tested,
            "family_notes": notes,
            "shuffled_families": shuffled,
            "null_of": null_of,
            "null_draws": draws,
            "load_matched_draws": load_matched,
            "items": run["inputs"]["items"],
        }
    )
