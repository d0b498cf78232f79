"""Families from a stored atlas, with no model."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import get_args

import numpy as np

from lesion.analysis.routing import profile, summarize
from lesion.audit.lineage import origins_of
from lesion.core.errors import LesionError, first_line, suggest
from lesion.core.experts import Layout
from lesion.core.family_file import read_json
from lesion.core.text import file_name
from lesion.families.atlas import Atlas
from lesion.families.methods import METHODS
from lesion.families.selector import Selector, overlap
from lesion.records.answers import FoundFamilies
from lesion.records.family import FamilyFile, Origin
from lesion.store.documents import write_record
from lesion.store.folder import RunFolder
from lesion.study.schema import Scope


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
    export: Path | None = None,
) -> FoundFamilies:
    """What is left out follows the run's own study, so that with no options this gives the registered families."""
    for value, known in ((method, list(METHODS)), (scope, get_args(Scope))):
        if value is not None and value not in known:
            raise LesionError(f"{value!r} is not known. {suggest(value, known)}")
    if size is not None and size < 1:
        raise LesionError("A family needs a size of at least 1.")
    folder = RunFolder(source)
    study = folder.record().study if folder.path.is_dir() else None
    registration = folder.registered() if folder.registration.is_file() else None
    if study:
        atlas, model = folder.load_atlas(), study.model
        own = study.selector(registration.critical if registration else {})
    else:
        (atlas, model), own = published_atlas(folder.path), Selector()
    used = replace(
        own,
        method=method or own.method,
        scope=scope or own.scope,
        size=size or own.size,
        exclude=own.exclude if exclude is None else exclude,
        layers=own.layers if layers is None else layers,
    )
    if METHODS[used.method].searches and (used != own or not registration):
        if method:
            raise LesionError('A search needs the model. Set `method = "search"` in a study, and run that.')
        used = replace(used, method=Selector.method)
    used.check(atlas.layout)
    registered = registration.families if registration else {}
    targets = {axis: [axis] for axis in atlas.axes} | (study.targets if study else {})
    targets |= registration.targets if registration else {}
    ranked = {name: axes for name, axes in targets.items() if set(axes) < set(atlas.axes)}
    chosen = {} if METHODS[used.method].searches else used.choose(atlas, ranked)
    if used == own:
        chosen |= registered
    found = FoundFamilies(
        **dict(summarize(atlas, study.domains if study else {}, study.seed if study else 0)),
        families=chosen,
        targets={name: targets[name] for name in chosen},
        model=model,
        layout=atlas.layout,
        method=used.method,
        scope=used.scope,
        size=used.size_in(atlas.layout),
        exclude=list(used.exclude),
        layers=list(used.layers) if used.layers else None,
        critical=used.critical,
        screened=bool(registration and registration.study.controls.critical_screen),
        registered=[name for name, experts in chosen.items() if registered.get(name) == experts],
        profiles={name: profile(atlas, targets[name], experts, used.tied) for name, experts in chosen.items()},
        overlap=overlap(chosen),
    )
    if export is None:
        return found
    written = _export(found, atlas, used, folder if study else None, export)
    return found.model_copy(update={"exported": list(map(str, written))})


def _export(found: FoundFamilies, atlas: Atlas, selector: Selector, run: RunFolder | None, out: Path) -> list[Path]:
    origins = origins_of(run, selector, found.families) if run else {}
    published = Origin(exploratory=True, history=[f"Chosen by {found.method} from a published atlas."])
    discovery = run.registered().discovery if run and found.registered else None
    searched = (
        {name: each for name, each in discovery.families.items() if name in found.registered} if discovery else {}
    )
    written = []
    for name, experts in found.families.items():
        written.append(out / f"{file_name(name)}.json")
        if name in searched:
            ranked = [(member.layer, member.expert) for member in searched[name].members]
        else:
            ranked = selector.ranked(atlas, found.targets[name], experts)
        family = FamilyFile(
            model=found.model,
            axis=name,
            axes=found.targets[name],
            experts_per_layer=found.layout.experts,
            experts=experts,
            ranked=ranked,
            **dict(origins.get(name, published)),
        )
        write_record(written[-1], family)
    return written
