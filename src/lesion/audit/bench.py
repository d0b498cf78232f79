"""The model at hand, loaded only when there is work for it."""

from collections.abc import Sequence
from dataclasses import dataclass

from lesion.audit.team import Team
from lesion.core.progress import Progress
from lesion.engines.checkpoint import Checkpoint
from lesion.engines.choice import Needs, open_engine, require_capable
from lesion.engines.protocol import Engine, Options


@dataclass
class Bench:
    engine_name: str
    checkpoint: Checkpoint
    options: Options
    needs: Needs
    sample: Sequence[Sequence[int]]
    team: Team
    progress: Progress
    _engine: Engine | None = None

    def check(self) -> None:
        require_capable(self.engine_name, self.checkpoint, self.options, self.needs, self.team.size)

    @property
    def engine(self) -> Engine:
        if self._engine is None:
            self.progress.note(f"Loading {self.checkpoint.name}")
            self._engine = open_engine(self.engine_name, self.checkpoint, self.options, self.needs, self.sample)
            for line in (f"Engine: {self._engine.setup.path}", *self._engine.setup.notes):
                self.progress.note(line)
        return self._engine

    def close(self) -> None:
        if self._engine:
            self._engine.close()
            self._engine = None
