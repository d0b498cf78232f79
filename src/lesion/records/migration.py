"""Documents of format 1, as today's. They are read through this, and stay on disk as they were written."""

from collections.abc import Callable
from typing import Any

from lesion.records.base import FORMAT_VERSION, Document
from lesion.records.registration import Registration
from lesion.records.run import RunRecord, ScoresRecord

Json = dict[str, Any]


def is_sealed(version: int) -> bool:
    """Whether every table and measurement in this format carries a seal."""
    return version >= 2


def upgraded(kind: type[Document], document: Json) -> Json:
    if document["format_version"] == FORMAT_VERSION or kind not in _FROM_1:
        return document
    return _FROM_1[kind](document)


def _with_band(study: Json) -> Json:
    """Such a run registered the mean plus two standard deviations."""
    return study | {"rules": study["rules"] | {"band": "paper"}}


def _with_fault(model: Json) -> Json:
    """Such a run's figures are wrong, and all that shows its precision must say so."""
    if model["engine"] == "transformers" and "nvfp4" in (model["quantization"] or ""):
        return model | {"quantization": f"{model['quantization']}, READ WITHOUT ITS EXPERTS' SCALES: redo this run"}
    return model


def _run(run: Json) -> Json:
    inputs = run["inputs"] | {"model": _with_fault(run["inputs"]["model"])}
    return run | {"study": _with_band(run["study"]), "inputs": inputs}


def _registration(registration: Json) -> Json:
    study, rest = _with_band(registration["study"]), dict(registration)
    load_matched, asked = rest.pop("load_matched_draws"), study["controls"]["load_matched"]
    passes = [name for name in study["passes"] if asked is True or name in (asked or ())]
    return rest | {
        "model": _with_fault(registration["model"]),
        "study": study,
        "rules": study["rules"],
        "targets": {axis: [axis] for axis in registration["families"]},
        "family_notes": {axis: notes | {"axes": [axis]} for axis, notes in registration["family_notes"].items()},
        "null_folds": dict.fromkeys(study["passes"], 1),
        "further_nulls": {"load_matched": {"draws": load_matched, "folds": dict.fromkeys(passes, 1)}},
    }


def _scores(record: Json) -> Json:
    setup = dict(record["setup"])
    if "Weights are streamed one layer at a time." in setup["notes"]:
        setup["path"] += ", streamed"
    return record | {"setup": setup, "release": "0.1.0"}


_FROM_1: dict[type[Document], Callable[[Json], Json]] = {
    RunRecord: _run,
    Registration: _registration,
    ScoresRecord: _scores,
}
