"""The model at hand, loaded only when there is work for it."""

from collections.abc import Sequence
from dataclasses import dataclass

from lesion.core.progress import Progress
from lesion.engines.checkpoint import Checkpoint
from lesion.engines.choice import Needs, open_engine
from lesion.engines.protocol import Engine, Options
from lesion.records.base import Record
from lesion.records.run import Model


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
    _engine: Engine | None = None

    def get(self) -> Engine:
        if self._engine is None:
            self.progress.note(f"Loading {self.checkpoint.name}")
            request = self.request
            self._engine = open_engine(request.engine, self.checkpoint, self.options, request.needs, self.sample)
            for line in (f"Engine: {self._engine.setup.path}", *self._engine.setup.notes):
                self.progress.note(line)
        return self._engine

    def close(self) -> None:
        if self._engine:
            self._engine.close()
            self._engine = None
