"""NPZ files."""

import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lesion.records.base import FORMAT_VERSION
from lesion.store.files import DamagedFileError, atomic, require_version


def write_arrays(path: Path, arrays: Mapping[str, Any]) -> None:
    with atomic(path) as stream:
        np.savez(stream, format_version=FORMAT_VERSION, **arrays)


def read_arrays(path: Path) -> dict[str, NDArray[Any]]:
    try:
        with np.load(path, allow_pickle=False) as file:
            arrays = dict(file)
    except (OSError, ValueError, EOFError, zipfile.BadZipFile) as error:
        raise DamagedFileError(path, error) from error
    require_version(path, arrays.pop("format_version", np.array(None)).item())
    return arrays
