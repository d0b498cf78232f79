"""Name what differs between the inputs of a run folder and those of the study at hand."""

import json
from collections.abc import Iterator
from typing import Any

from lesion.records.run import Model, RunRecord

MOST_NAMED = 4
PLACES: Any = {
    "model": True,
    "revision": True,
    "dtype": True,
    "trust_remote_code": True,
    "atlas": {"data"},
    "passes": {"__all__": {"data"}},
    "families": {"given"},
}
"""Settings that only say where things are. What they lead to is compared instead, so files may move."""


def changed_model(begun: Model, now: Model) -> str | None:
    """The weights decide the quantization. What a folder did not record cannot be compared."""
    known = {name for name, value in begun if value is not None} - {"quantization"}
    return name_differences({"model": begun.model_dump(include=known)}, {"model": now.model_dump(include=known)})


def changed_inputs(begun: RunRecord, now: RunRecord) -> str | None:
    def described(record: RunRecord) -> dict[str, object]:
        items = {
            name: {axis: each.model_dump(include={"fingerprints", "metric_code"}) for axis, each in axes.items()}
            for name, axes in record.inputs.items.items()
        }
        return {"study": record.study.model_dump(exclude=PLACES), "given": record.inputs.given, "items": items}

    return changed_model(begun.inputs.model, now.inputs.model) or name_differences(described(begun), described(now))


def name_differences(stored: object, current: object) -> str | None:
    """Only the first section that differs is named, since the later ones follow from the earlier."""
    before, after = json.loads(json.dumps([stored, current]))
    sections = (list(_walk(key, before[key], value)) for key, value in after.items())
    found = next(filter(None, sections), [])
    more = f"; and {len(found) - MOST_NAMED} more" if len(found) > MOST_NAMED else ""
    return "; ".join(found[:MOST_NAMED]) + more if found else None


def _walk(path: str, stored: Any, current: Any) -> Iterator[str]:
    if stored == current:
        return
    if path.endswith(".fingerprints"):
        changed = [item for item in stored | current if stored.get(item) != current.get(item)]
        yield (
            f"{path.removesuffix('.fingerprints')}: the text or tokens of {len(changed)} items, such as {changed[0]!r}"
        )
    elif path.endswith(".metric_code"):
        yield f"{path.removesuffix('.metric_code')}: the code of its metric, from `add_metric`"
    elif isinstance(stored, dict) and isinstance(current, dict):
        for key in sorted(stored | current, key=lambda key: key != "fingerprints"):
            yield from _walk(path if key == "*" else f"{path}.{key}".lstrip("."), stored.get(key), current.get(key))
    else:
        yield f"{path} was {_short(stored)} and is now {_short(current)}"


def _short(value: Any) -> str:
    text = "unset" if value is None else json.dumps(value, ensure_ascii=False)
    return text if len(text) <= 44 else text[:41] + "..."
