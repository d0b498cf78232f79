"""Families from a stored atlas, with no model."""

import os
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, get_args

import numpy as np

from lesion.analysis.separation import separation
from lesion.audit.stored import layout_from, load_atlas, load_study, selector_for
from lesion.core.errors import LesionError, first_line, suggest
from lesion.core.experts import Layout, from_json
from lesion.core.family_file import family_document, read_json
from lesion.core.text import file_name
from lesion.families import selector as families
from lesion.families.atlas import Atlas, describe
from lesion.store.files import write_document
from lesion.store.folder import RunFolder
from lesion.study.schema import Method, Scope


def published_atlas(path: Path) -> tuple[Atlas, str]:
    """The paper's `atlas_mass.json`: `mass[axis][layer][expert]`."""
    document = read_json(path)
    try:
        axes = list(document["mass"])
        layers = sorted(document["mass"][axes[0]], key=int)
        mass = np.array([[document["mass"][axis][layer] for layer in layers] for axis in axes], float)
        if mass.ndim != 3 or len(axes) < 2 or not (np.isfinite(mass) & (mass >= 0)).all() or not mass.any((1, 2)).all():
            raise ValueError("it needs two axes or more, each with finite masses that are not negative")
        layout = Layout(tuple(map(int, layers)), mass.shape[2], int(document.get("top_k", 1)))
    except (LookupError, TypeError, ValueError) as error:
        raise LesionError(
            f'{path} is no atlas ({first_line(error)}). Give a run folder, or JSON with "mass": '
            f"{{axis: {{layer: [...]}}}}."
        ) from error
    return Atlas(axes, layout, np.arange(len(axes)), {"mass": mass}), str(document.get("model"))


def find_families(
    source: str | os.PathLike[str],
    method: str | None = None,
    scope: str | None = None,
    size: int | None = None,
    exclude: Sequence[int] | None = None,
    layers: Sequence[int] | None = None,
) -> dict[str, Any]:
    """What is left out follows the run's own study, so that with no options this gives the registered families."""
    for value, known in ((method, get_args(Method)), (scope, get_args(Scope))):
        if value is not None and value not in known:
            raise LesionError(f"{value!r} is not known. {suggest(value, known)}")
    if size is not None and size < 1:
        raise LesionError("A family needs a size of at least 1.")
    folder, selector, domains, seed = RunFolder(source), families.Selector(), {}, 0
    registration = folder.registered() if folder.registration.is_file() else None
    if folder.path.is_dir():
        study, atlas = load_study(folder), load_atlas(folder)
        selector = selector_for(study, from_json(registration["critical"]) if registration else {})
        model, domains, seed = study.model, study.domains, study.seed
    else:
        atlas, model = published_atlas(folder.path)
    asked: dict[str, Any] = {"method": method, "scope": scope, "size": size, "exclude": exclude, "layers": layers}
    used = replace(selector, **{key: value for key, value in asked.items() if value is not None})
    used.check(atlas.layout)
    chosen = families.choose_families(atlas, used)
    registered = (
        {axis: from_json(experts) for axis, experts in registration["families"].items()} if registration else {}
    )
    if used == selector:
        chosen |= registered
    return {
        "families": chosen,
        "model": model,
        "layout": asdict(atlas.layout),
        **vars(used),
        "size": used.size_in(atlas.layout),
        "screened": bool(registration and registration["study"]["controls"]["critical_screen"]),
        "registered": [axis for axis, experts in chosen.items() if registered.get(axis) == experts],
        "profiles": {axis: families.profile(atlas, axis, chosen[axis], used.tied) for axis in atlas.axes},
        "overlap": families.overlap(chosen),
        **describe(atlas),
        "separation": separation(atlas, domains, seed),
    }


def export_families(found: dict[str, Any], folder: Path) -> list[Path]:
    written = []
    for axis, experts in found["families"].items():
        written.append(folder / f"{file_name(axis)}.json")
        document = family_document(axis, experts, layout_from(found["layout"]), found["model"])
        write_document(written[-1], document | {"exploratory": axis not in found["registered"]})
    return written
