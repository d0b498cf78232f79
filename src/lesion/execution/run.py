from dataclasses import dataclass, field
from functools import cached_property

from lesion.items.stored import Cases, load_cases
from lesion.metrics.cases import Case
from lesion.records.registration import Survey
from lesion.records.run import RunRecord
from lesion.store.folder import RunFolder
from lesion.study.schema import Study
from lesion.study.section import ATLAS


@dataclass
class Run:
    """A study under one seed, whose folder is begun. What the folder holds is what is run."""

    folder: RunFolder
    survey: Survey = field(default_factory=Survey)
    """What the stages before the registration have found."""

    @cached_property
    def record(self) -> RunRecord:
        return self.folder.record()

    @cached_property
    def cases(self) -> Cases:
        return load_cases(self.folder)

    @property
    def study(self) -> Study:
        return self.record.study

    @property
    def atlas_axes(self) -> list[str]:
        return [axis for name, axis in self.cases if name == ATLAS]

    @property
    def atlas_cases(self) -> list[Case]:
        return [case for axis in self.atlas_axes for case in self.cases[ATLAS, axis]]

    @property
    def atlas_texts(self) -> list[tuple[int, ...]]:
        return [case.spans[0].tokens for case in self.atlas_cases]

    @property
    def is_registered(self) -> bool:
        return self.folder.registration.exists()
