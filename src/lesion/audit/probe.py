"""The model as a search sees it. Its answers are kept, so that a search resumes by asking the same again."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from lesion.core.experts import ExpertSet
from lesion.core.hashing import digest
from lesion.core.requests import Floats
from lesion.discovery.probe import EngineProbe
from lesion.engines.checkpoint import Checkpoint
from lesion.engines.hf.attribution import covers
from lesion.engines.protocol import Options
from lesion.execution.executor import Executor
from lesion.execution.run import Run
from lesion.store.arrays import read_arrays, write_arrays
from lesion.store.files import DamagedFileError


def can_take_gradients(engine: str, checkpoint: Checkpoint, options: Options) -> bool:
    """Unless the weights are streamed."""
    whole = engine == "transformers" and not (options.device_map or checkpoint.quantization)
    return whole and covers(checkpoint.routers)


def answers_of(run: Run) -> Path:
    return run.folder.path / "search"


@dataclass(frozen=True)
class StoredProbe:
    live: EngineProbe
    folder: Path

    @staticmethod
    def of(executor: Executor, run: Run) -> "StoredProbe":
        engine, study = executor.engine, run.study
        streamed = "streamed" in engine.setup.path  # once the weights are loaded, free memory no longer tells
        gradients = not streamed and can_take_gradients(study.engine, executor.model.checkpoint, executor.options)
        return StoredProbe(EngineProbe(engine, run.atlas_texts, study.operator, gradients), answers_of(run))

    @property
    def gradients(self) -> bool:
        return self.live.gradients

    def nll(self, sets: Sequence[ExpertSet], texts: Sequence[int]) -> Floats:
        return self._kept(["nll", list(sets), list(map(int, texts))], lambda: self.live.nll(sets, texts))

    def slopes(self, under: ExpertSet, texts: Sequence[int]) -> Floats:
        return self._kept(["slopes", under, list(map(int, texts))], lambda: self.live.slopes(under, texts))

    def _kept(self, question: list[object], ask: Callable[[], Floats]) -> Floats:
        path = self.folder / f"{digest([self.live.engine.setup.path, question])[:24]}.npz"
        with suppress(DamagedFileError):  # as is one that is not there
            return read_arrays(path)["answer"]
        answer = ask()
        write_arrays(path, {"answer": answer})
        return answer
