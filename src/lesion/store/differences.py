"""Name what differs between the inputs of a run folder and those of the study at hand."""

import json
from collections.abc import Iterator
from typing import Any

MOST_NAMED = 4


def name_differences(stored: Any, current: Any) -> str | None:
    """Only the first section that differs is named, since the later ones follow from the earlier."""
    sections = (list(_walk(key, stored[key], value)) for key, value in json.loads(json.dumps(current)).items())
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
    elif isinstance(stored, dict) and isinstance(current, dict):
        for key in sorted(stored | current, key=lambda key: key != "fingerprints"):
            yield from _walk(path if key == "*" else f"{path}.{key}".lstrip("."), stored.get(key), current.get(key))
    else:
        yield f"{path} was {_short(stored)} and is now {_short(current)}"


def _short(value: Any) -> str:
    text = "unset" if value is None else json.dumps(value, ensure_ascii=False)
    return text if len(text) <= 44 else text[:41] + "..."
