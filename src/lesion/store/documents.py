"""Records as JSON files."""

import json
import re
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError

from lesion.core.errors import LesionError
from lesion.core.family_file import read_json
from lesion.core.hashing import digest
from lesion.records.base import Document, Sealed
from lesion.records.migration import Json, is_sealed, upgraded
from lesion.store.files import require_version, write_text

LIST_OF_NUMBERS = re.compile(r"\[\n[-+\d.,e\s]+\]")
"""Kept on one line: a registration has a hundred thousand expert numbers."""
AnyDocument = TypeVar("AnyDocument", bound=Document)
AnySealed = TypeVar("AnySealed", bound=Sealed)


def _hash(document: Json) -> str:
    return digest({key: value for key, value in document.items() if key not in ("hash", "format_version")})


def sealed(record: AnySealed) -> AnySealed:
    return record.model_copy(update={"hash": _hash(record.as_json())})


def write_record(path: Path, record: Document) -> None:
    document = (sealed(record) if isinstance(record, Sealed) else record).as_json()
    text = json.dumps(document, indent=1, allow_nan=False)
    write_text(path, LIST_OF_NUMBERS.sub(lambda found: "".join(found[0].split()), text) + "\n")


def read_document(path: Path) -> dict[str, Any]:
    """The JSON as it was written, in whichever format."""
    document = read_json(path)
    require_version(path, document.get("format_version") if isinstance(document, dict) else None)
    return document


def read_record(path: Path, kind: type[AnyDocument]) -> AnyDocument:
    document = read_document(path)
    must_match = issubclass(kind, Sealed) and ("hash" in document or is_sealed(document["format_version"]))
    if must_match and document.get("hash") != _hash(document):
        raise LesionError(f"{path} was edited: it no longer matches its hash. Restore it, or start a new folder.")
    try:
        return kind.model_validate(upgraded(kind, document))
    except ValidationError as invalid:
        fault = invalid.errors()[0]
        cause = f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}"
    except (LookupError, TypeError) as error:
        cause = repr(error)
    raise LesionError(f"{path} was edited or damaged ({cause}). Restore it, or start a new folder.")
