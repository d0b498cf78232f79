"""Do the registration, the items, the scores and the verdict still agree?"""

import math
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
from pydantic import BaseModel

from lesion.audit.conclusion import conclude
from lesion.core.errors import LesionError
from lesion.followups.evaluation import evaluate
from lesion.items.stored import load_cases, load_items
from lesion.records.base import Document
from lesion.records.run import RedoneAtlas
from lesion.store.differences import name_differences
from lesion.store.documents import read_document, read_record
from lesion.store.folder import RunFolder, atlas_hash, is_outdated
from lesion.store.scores import Scores
from lesion.store.tables import read_table

MEASURED = ("/effect", "/on_target", "/worst_off_target", "/baseline", "/ablated")
"""What no change of the rules can move."""


def verify(folder: RunFolder) -> dict[str, str | None]:
    """For each check, what is wrong, or None."""
    folder.require(folder.registration)
    checks: dict[str, Callable[[RunFolder], str | None]] = {
        "the registration matches its hash": _registration,
        "the model and the study are those registered": _inputs,
        "the items are those registered": _items,
        "the atlas is the one registered": _atlas,
        "the scores are as they were written": _seals,
        "each score is the mean of its tokens": _tokens,
        "the verdict follows from the scores": _verdict,
        "each follow-up follows from its scores": _followups,
    }
    folders = [folder, *(RunFolder(path.parent) for path in sorted(folder.path.glob("seeds/*/run.json")))]
    faults: dict[str, str | None] = {}
    for name, check in checks.items():
        try:
            faults[name] = next(filter(None, map(check, folders)), None)
        except LesionError as error:
            faults[name] = str(error)
    return faults


def _registration(folder: RunFolder) -> None:
    folder.registered()


def _inputs(folder: RunFolder) -> str | None:
    registration, record = folder.registered(), folder.record()
    parts = {"study", "layout", "items"}
    registered = registration.model_dump(mode="json", include=parts) | {
        "model": registration.model.model_dump(exclude={"name"}),
        "given": {
            name: registration.families[name] for name, notes in registration.family_notes.items() if notes.given
        },
    }
    found = record.model_dump(mode="json", include=parts) | record.inputs.model_dump(mode="json", exclude={"origins"})
    difference = name_differences(registered, found)
    return f"{folder.run} was edited: {difference}." if difference else None


def _items(folder: RunFolder) -> str | None:
    cases = load_cases(folder)
    for name, axes in folder.registered().items.items():
        for axis, summary in axes.items():
            if {case.item.id: case.fingerprint for case in cases.get((name, axis), [])} != summary.fingerprints:
                return f"{folder.items} has other items for {name}, {axis}."
    return None


def _atlas(folder: RunFolder) -> str | None:
    expected = folder.registered().atlas_hash
    if folder.redone_atlas.exists():
        again = read_record(folder.redone_atlas, RedoneAtlas)
        expected = again.redone if again.registered == expected else expected
    return None if atlas_hash(folder.load_atlas()) == expected else f"{folder.atlas} has changed."


def _seals(folder: RunFolder) -> str | None:
    groups = {(*key, item.id): item.group for key, items in load_items(folder).items() for item in items}
    places = [folder.scores.path, *folder.path.glob("controls/*/"), *folder.path.glob("followups/*/scores/")]
    for scores in map(Scores, places):
        scores.record()
        for path in scores.files():
            rows = read_table(path).group_by(["pass", "axis", "item", "group"]).aggregate([]).to_pylist()
            for row in rows:
                if groups.get((row["pass"], row["axis"], row["item"])) != row["group"]:
                    return f"{path} was edited: item {row['item']!r} has another `group` in {folder.items.name}."
    return None


def _tokens(folder: RunFolder) -> str | None:
    rows = folder.scores.frame(["pass", "condition", "item", "score", "tokens", "token_nll"], with_tokens=True)
    rows = rows[rows["tokens"] > 0]
    wrong = rows[~np.isclose([np.mean(tokens, dtype=float) for tokens in rows["token_nll"]], rows["score"], atol=1e-9)]
    return f"{len(wrong)} scores differ, such as {wrong.iloc[0, :3].tolist()}." if len(wrong) else None


def _verdict(folder: RunFolder) -> str | None:
    return _differs(folder.require(folder.verdict), conclude(folder), folder.verdict.name)


def _followups(folder: RunFolder) -> str | None:
    registration = folder.registered()
    faults = (
        _differs(place / "result.json", evaluate(place, registration), place.name) for place in folder.followups()
    )
    return next(filter(None, faults), None)


def _differs(path: Path, fresh: Document, name: str) -> str | None:
    """Of what an earlier release judged by its own rules, only the measurements can be checked."""
    outdated = is_outdated(path)
    for where, stored, computed in _differences(read_document(path), fresh, name):
        if not outdated or where.endswith(MEASURED):
            return f"{where} says {str(stored)[:60]}, and the scores give {str(computed)[:60]}."
    return None


def _differences(stored: object, fresh: object, where: str) -> Iterator[tuple[str, object, object]]:
    if isinstance(stored, dict) and isinstance(fresh, BaseModel):
        # A record may gain a key without failing the folders written before it.
        aliases = {name: field.alias or name for name, field in type(fresh).model_fields.items()}
        for name, value in fresh:
            if (key := aliases.get(name, name)) in stored:
                yield from _differences(stored[key], value, f"{where}/{key}")
    elif isinstance(stored, dict) and isinstance(fresh, dict):
        by_text = {str(key): value for key, value in fresh.items()}
        for key in stored | by_text:
            yield from _differences(stored.get(key), by_text.get(key), f"{where}/{key}")
    elif isinstance(stored, list) and isinstance(fresh, list | tuple) and len(stored) == len(fresh):
        for index, pair in enumerate(zip(stored, fresh, strict=True)):
            yield from _differences(*pair, f"{where}/{index}")
    elif isinstance(stored, float) and isinstance(fresh, float):
        # Another machine's linear algebra may round the last digits differently.
        if not math.isclose(stored, fresh, rel_tol=1e-7, abs_tol=1e-10):
            yield where, stored, fresh
    elif stored != fresh:
        yield where, stored, fresh
