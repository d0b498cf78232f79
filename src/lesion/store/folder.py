"""Where each thing lives in a run folder, and who may write there."""

import hashlib
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import filelock

from lesion.core.errors import LesionError
from lesion.families.atlas import Atlas
from lesion.records.base import FORMAT_VERSION, Document
from lesion.records.registration import Registration
from lesion.records.run import RunRecord
from lesion.store.arrays import read_arrays
from lesion.store.documents import AnyDocument, read_document, read_record, write_record
from lesion.store.files import atomic
from lesion.store.scores import Scores


def atlas_hash(atlas: Atlas) -> str:
    total = hashlib.sha256(atlas.labels.astype("<i8").tobytes())
    for name in sorted(atlas.measures):
        total.update(atlas.measures[name].tobytes())
    return total.hexdigest()


class RunFolder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)
        self.run, self.registration = self.path / "run.json", self.path / "registration.json"
        self.verdict, self.report = self.path / "verdict.json", self.path / "report.html"
        self.items, self.atlas, self.causal = (
            self.path / name for name in ("items.parquet", "atlas.npz", "causal.npz")
        )
        self.redone_atlas = self.path / "atlas_redone.json"
        self.scores = Scores(self.path / "scores")
        self._registered: tuple[bytes, Registration] | None = None

    def control(self, name: str) -> Scores:
        return Scores(self.path / "controls" / name)

    def replicate(self, seed: int) -> "RunFolder":
        return RunFolder(self.path / "seeds" / str(seed))

    def followup(self, name: str) -> Path:
        return self.path / "followups" / name

    def followups(self) -> list[Path]:
        """Those that are finished."""
        return sorted(result.parent for result in self.path.glob("followups/*/result.json"))

    def with_replicates(self) -> list["RunFolder"]:
        return [self, *(self.replicate(seed) for seed in self.record().study.seeds)]

    def require(self, file: Path) -> Path:
        if not self.run.is_file():
            raise LesionError(f"{self.path} is not a run folder. Name the --out of a `lesion run`.")
        if not file.exists():
            raise LesionError(f"{self.path} has no {file.name}. Finish it with the command that began it.")
        return file

    def record(self) -> RunRecord:
        return read_record(self.require(self.run), RunRecord)

    def registered(self) -> Registration:
        """It is large, and every stage asks for it, so it is read again only when its bytes have changed."""
        contents = self.require(self.registration).read_bytes()
        if self._registered is None or self._registered[0] != contents:
            self._registered = contents, read_record(self.registration, Registration)
        return self._registered[1]

    def load_atlas(self) -> Atlas:
        measures = read_arrays(self.require(self.atlas))
        axes, labels = measures.pop("axes").tolist(), measures.pop("labels")
        if self.causal.exists():
            measures["effect"] = read_arrays(self.causal)["effect"]
        return Atlas(axes, self.record().layout, labels, measures)

    def earlier(self, result: Path) -> Path | None:
        """Where a verdict or a follow-up's result stands as an earlier release judged it, if one did."""
        if self._kept(result).exists():
            return self._kept(result)
        return result if is_outdated(result) else None

    def write_result(self, path: Path, result: Document) -> None:
        """What an earlier release judged is kept under `earlier/`."""
        if is_outdated(path):
            with atomic(self._kept(path)) as stream:
                stream.write(path.read_bytes())
        write_record(path, result)

    def _kept(self, result: Path) -> Path:
        return self.path / "earlier" / result.relative_to(self.path)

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


def current(result: Path, kind: type[AnyDocument], compute: Callable[[], AnyDocument]) -> AnyDocument:
    """A stored result, unless it was judged by other rules than today's or lacks what was added since."""
    if not is_outdated(result):
        with suppress(LesionError):
            return read_record(result, kind)
    return compute()


def is_outdated(result: Path) -> bool:
    """Whether an earlier release wrote it. One that is absent or unreadable is not."""
    try:
        return read_document(result)["format_version"] < FORMAT_VERSION
    except LesionError:
        return False
