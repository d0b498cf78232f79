"""Do the registration, the items, the scores and the verdict still agree?"""

import json
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from lesion.audit.conclusion import conclude
from lesion.audit.evaluation import evaluate
from lesion.audit.registration import atlas_hash
from lesion.audit.stored import load_atlas, load_cases
from lesion.core.errors import LesionError
from lesion.store.files import read_document
from lesion.store.folder import RunFolder


def verify(folder: RunFolder) -> dict[str, str | None]:
    """For each check, what is wrong, or None."""
    folder.require(folder.registration)
    checks: dict[str, Callable[[RunFolder], str | None]] = {
        "the registration matches its hash": _registration,
        "the items are those registered": _items,
        "the atlas is the one registered": _atlas,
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


def _items(folder: RunFolder) -> str | None:
    cases = load_cases(folder)
    for name, axes in folder.registered()["items"].items():
        for axis, summary in axes.items():
            if {case.item.id: case.fingerprint for case in cases.get((name, axis), [])} != summary["fingerprints"]:
                return f"{folder.items} has other items for {name}, {axis}."
    return None


def _atlas(folder: RunFolder) -> str | None:
    return (
        None if atlas_hash(load_atlas(folder)) == folder.registered()["atlas_hash"] else f"{folder.atlas} has changed."
    )


def _tokens(folder: RunFolder) -> str | None:
    rows = folder.scores.frame(["pass", "condition", "item", "score", "tokens", "token_nll"], with_tokens=True)
    rows = rows[rows["tokens"] > 0]
    wrong = rows[~np.isclose([np.mean(tokens, dtype=float) for tokens in rows["token_nll"]], rows["score"], atol=1e-9)]
    return f"{len(wrong)} scores differ, such as {wrong.iloc[0, :3].tolist()}." if len(wrong) else None


def _verdict(folder: RunFolder) -> str | None:
    return _differs(read_document(folder.require(folder.verdict)), conclude(folder), folder.verdict.name)


def _followups(folder: RunFolder) -> str | None:
    finished = folder.followups()
    faults = (
        _differs(read_document(place / "result.json"), evaluate(place, folder.registered()), place.name)
        for place in finished
    )
    return next(filter(None, faults), None)


def _differs(stored: dict[str, Any], fresh: dict[str, Any], name: str) -> str | None:
    del stored["format_version"]
    return _first_difference(stored, json.loads(json.dumps(fresh)), name)


def _first_difference(stored: Any, fresh: Any, path: str) -> str | None:
    if isinstance(stored, list) and isinstance(fresh, list):
        stored, fresh = dict(enumerate(stored)), dict(enumerate(fresh))
    if isinstance(stored, dict) and isinstance(fresh, dict):
        faults = (_first_difference(stored.get(key), fresh.get(key), f"{path}/{key}") for key in stored | fresh)
        return next(filter(None, faults), None)
    # Another machine's linear algebra may round the last digits differently.
    close = (
        isinstance(stored, float)
        and isinstance(fresh, float)
        and math.isclose(stored, fresh, rel_tol=1e-7, abs_tol=1e-10)
    )
    return (
        None if close or stored == fresh else f"{path} says {str(stored)[:60]}, and the scores give {str(fresh)[:60]}."
    )
