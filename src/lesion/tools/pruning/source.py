"""What `lesion prune` is pointed at: a model, or a run that names one."""

from dataclasses import dataclass

from lesion.core.errors import LesionError, suggest
from lesion.core.experts import ExpertSet
from lesion.engines.checkpoint import Checkpoint
from lesion.execution.ranks import Ranks
from lesion.execution.run import Run
from lesion.followups.running import ModelPlace, reopen_model
from lesion.store.folder import RunFolder
from lesion.tools.named_experts import named_experts


@dataclass(frozen=True)
class Source:
    checkpoint: Checkpoint
    families: dict[str, ExpertSet]
    """A run's registered families."""

    @staticmethod
    def open(name: str, revision: str, place: ModelPlace, must_be_run: bool) -> "Source":
        if Ranks.launched().size > 1:
            raise LesionError("One process writes a checkpoint. Run `lesion keep` under torchrun, and prune without.")
        folder = RunFolder(name)
        if must_be_run or folder.run.is_file():
            families = folder.registered().families
            return Source(reopen_model(Run(folder), place), families)
        if place.location:
            raise LesionError(f"--model goes with a run folder, and {name} is none. Leave it out.")
        return Source(Checkpoint(name, revision, remote_code=place.remote_code), {})

    def family(self, name: str) -> ExpertSet:
        if name in self.families:
            return self.families[name]
        try:
            return named_experts(name, self.checkpoint.routers.layout)
        except LesionError as error:
            if self.families and name.isidentifier():
                raise LesionError(f"The run has no family {name!r}. {suggest(name, self.families)}") from error
            raise
