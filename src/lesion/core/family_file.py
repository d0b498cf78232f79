"""One family as a small JSON file, for use outside a study."""

import json
import os
from pathlib import Path
from typing import Any

from lesion.core.errors import LesionError, first_line
from lesion.core.experts import Layout


def read_json(path: str | os.PathLike[str]) -> Any:
    try:
        return json.loads(Path(path).read_bytes())
    except OSError as error:
        raise LesionError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    except (ValueError, RecursionError) as error:
        raise LesionError(f"{path} is not valid JSON: {first_line(error)}. Mend or restore it.") from error


def read_family(path: str | os.PathLike[str], layout: Layout) -> Any:
    document = read_json(path)
    if not isinstance(document, dict) or "experts" not in document:
        raise LesionError(f"{path} holds no family. Write one with `lesion families RUN --export FOLDER`.")
    if document.get("experts_per_layer", layout.experts) != layout.experts:
        raise LesionError(
            f"{path} is a family of {document.get('model')}, with {document['experts_per_layer']} experts a layer; "
            f"this model has {layout.experts}. Use it with the model that it came from."
        )
    return document["experts"]
