"""The model at hand, loaded only when there is work for it."""

from collections.abc import Sequence
from dataclasses import dataclass

from lesion.core.progress import Progress
from lesion.engines.checkpoint import Checkpoint
from lesion.engines.choice import Needs, open_engine
from lesion.engines.hf.engine import TransformersEngine
from lesion.engines.protocol import Options
from lesion.execution.cached_engine import CachedEngine
from lesion.execution.fingerprint import Fingerprint
from lesion.records.base import Record
from lesion.records.run import Model
from lesion.store.cache import DiskCache, MemoryCache
from lesion.store.folder import RunFolder


class EngineRequest(Record):
    """All that another rank needs to open the same engine."""

    engine: str
    location: str
    revision: str
    dtype: str
    remote_code: bool
    needs: Needs

    @staticmethod
    def of(engine: str, checkpoint: Checkpoint, needs: Needs) -> "EngineRequest":
        return EngineRequest(
            engine=engine,
            location=checkpoint.name,
            revision=checkpoint.commit or "main",
            dtype=checkpoint.dtype_name,
            remote_code=checkpoint.remote_code,
            needs=needs,
        )

    def checkpoint(self) -> Checkpoint:
        return Checkpoint(self.location, self.revision, self.dtype, self.remote_code)


def identify(checkpoint: Checkpoint, engine: str, file_hashes: dict[str, str]) -> Model:
    """`file_hashes` remembers the hashes of unchanged files, and gains the new ones."""
    return Model(
        weights=checkpoint.identity(file_hashes),
        type=checkpoint.config.model_type,
        dtype=checkpoint.dtype_name,
        quantization=checkpoint.quantization_on(engine),
        engine=engine,
        vocabulary=checkpoint.vocabulary,
        eos_token_id=checkpoint.end_tokens,
    )


@dataclass
class LazyEngine:
    request: EngineRequest
    checkpoint: Checkpoint
    options: Options
    sample: Sequence[Sequence[int]]
    """Texts for the self-test."""
    progress: Progress
    folder: RunFolder
    """It remembers the hashes of the weights."""
    _engine: CachedEngine | None = None

    def __post_init__(self) -> None:
        # vLLM batches by its own clock, and remote code is no part of the weights' identity.
        repeatable = self.request.engine == "transformers" and not self.request.remote_code
        self._disk = DiskCache.of_user(self.progress.note) if self.options.cache and repeatable else None

    def get(self) -> CachedEngine:
        if self._engine is None:
            self.progress.note(f"Loading {self.checkpoint.name}")
            self._engine = self._open()
            for line in (f"Engine: {self._engine.setup.path}", *self._engine.setup.notes):
                self.progress.note(line)
        return self._engine

    def _open(self) -> CachedEngine:
        request, checkpoint, disk = self.request, self.checkpoint, self._disk
        hashes = dict(self.folder.record().file_hashes) if self.folder.run.exists() else {}
        before = identify(checkpoint, request.engine, hashes) if disk and disk.open() else None
        engine = open_engine(request.engine, checkpoint, self.options, request.needs, self.sample)
        # Weights that were saved over while they loaded are neither the old ones nor the new.
        if disk and before and before == identify(checkpoint, request.engine, hashes):
            assert isinstance(engine, TransformersEngine)
            return CachedEngine(engine, disk, Fingerprint(engine, checkpoint, before))
        return CachedEngine(engine, MemoryCache(), lambda _: "this engine")

    def note_savings(self) -> None:
        if self._engine and 100 * (usage := self._engine.usage).served > usage.computed:
            share = usage.served / (usage.served + usage.computed)
            self.progress.note(f"{share:.0%} of the token passes had been computed before, and were used again")

    def close(self) -> None:
        if self._engine:
            self._engine.close()
            self._engine = None
