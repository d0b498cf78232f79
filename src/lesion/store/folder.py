"""Where each thing lives in a run folder, and who may write there."""

import os
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import filelock
import numpy as np

from lesion.core.errors import LesionError
from lesion.core.hashing import digest
from lesion.store.files import FORMAT_VERSION, DamagedFileError, atomic, read_document, require_version, write_document
from lesion.store.scores import Scores


class RunFolder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)
        self.run, self.registration = self.path / "run.json", self.path / "registration.json"
        self.verdict, self.report = self.path / "verdict.json", self.path / "report.html"
        self.items, self.atlas, self.causal = (
            self.path / name for name in ("items.parquet", "atlas.npz", "causal.npz")
        )
        self.scores = Scores(self.path / "scores")

    def control(self, name: str) -> Scores:
        return Scores(self.path / "controls" / name)

    def replicate(self, seed: int) -> "RunFolder":
        return RunFolder(self.path / "seeds" / str(seed))

    def followup(self, name: str) -> Path:
        return self.path / "followups" / name

    def followups(self) -> list[Path]:
        """Those that are finished."""
        return sorted(result.parent for result in self.path.glob("followups/*/result.json"))

    def require(self, file: Path) -> Path:
        if not self.run.is_file():
            raise LesionError(f"{self.path} is not a run folder. Name the --out of a `lesion run`.")
        if not file.exists():
            raise LesionError(f"{self.path} has no {file.name} yet. Finish it with the `lesion run` that began it.")
        return file

    def register(self, decisions: dict[str, Any]) -> None:
        write_document(self.registration, {"hash": digest(decisions), **decisions})

    def registered(self) -> dict[str, Any]:
        document = read_document(self.require(self.registration))
        if digest(
            {key: value for key, value in document.items() if key not in ("hash", "format_version")}
        ) != document.get("hash"):
            raise LesionError(
                f"{self.registration} was edited: it no longer matches its hash. Restore it, or start a new folder."
            )
        return document

    @contextmanager
    def locked(self) -> Iterator[None]:
        """The system frees the lock when its holder dies, so a killed run never blocks its own resumption."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            if not self.run.exists() and any(not entry.name.startswith(".") for entry in self.path.iterdir()):
                raise LesionError(
                    f"{self.path} holds other files, and is not a run folder. Choose a new or empty folder."
                )
            lock = filelock.FileLock(self.path / ".lock").acquire(timeout=0)
        except filelock.Timeout:
            raise LesionError(
                f"Another run is writing to {self.path}. Wait for it, or choose another folder."
            ) from None
        except OSError as error:
            raise LesionError(f"Cannot use {self.path} as a run folder: {error.strerror}. Choose another.") from error
        with lock:
            for draft in self.path.rglob(".*.draft"):
                draft.unlink(missing_ok=True)
            yield


def write_arrays(path: Path, arrays: dict[str, Any]) -> None:
    with atomic(path) as stream:
        np.savez(stream, format_version=FORMAT_VERSION, **arrays)


def read_arrays(path: Path) -> dict[str, Any]:
    try:
        with np.load(path, allow_pickle=False) as file:
            arrays = dict(file)
    except (OSError, ValueError, EOFError, zipfile.BadZipFile) as error:
        raise DamagedFileError(path, error) from error
    require_version(path, arrays.pop("format_version", np.array(None)).item())
    return arrays
