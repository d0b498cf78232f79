"""Records as JSON files."""

import json
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError

from lesion.core.errors import LesionError
from lesion.core.family_file import read_json
from lesion.core.hashing import digest
from lesion.records.base import Document, Sealed
from lesion.records.migration import Json, is_sealed, upgraded
from lesion.store.files import require_version, write_text

ENCODE = json.JSONEncoder(allow_nan=False, separators=(",", ":")).encode
AnyDocument = TypeVar("AnyDocument", bound=Document)
AnySealed = TypeVar("AnySealed", bound=Sealed)


def _hash(document: Json) -> str:
    return digest({key: value for key, value in document.items() if key not in ("hash", "format_version")})


def sealed(record: AnySealed) -> AnySealed:
    return record.model_copy(update={"hash": _hash(record.as_json())})


def write_record(path: Path, record: Document) -> None:
    document = record.as_json()
    if isinstance(record, Sealed):
        document["hash"] = _hash(document)
    write_text(path, _laid_out(document) + "\n")


def _laid_out(value: Any, indent: str = "") -> str:
    """Indented, but with a list of numbers on one line: a registration has a hundred thousand expert numbers."""
    inner = indent + " "
    if isinstance(value, dict) and value:
        lines = [f"{inner}{ENCODE(key)}: {_laid_out(each, inner)}" for key, each in value.items()]
        return "{\n" + ",\n".join(lines) + f"\n{indent}}}"
    if isinstance(value, list) and value and not isinstance(value[0], int | float):
        return "[\n" + ",\n".join(inner + _laid_out(each, inner) for each in value) + f"\n{indent}]"
    return ENCODE(value)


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
