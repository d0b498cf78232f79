"""`run.json`: what a run folder was begun for."""

from lesion.core.experts import ExpertSet, Layout
from lesion.records.base import Document, Record, Sealed
from lesion.records.family import Origin
from lesion.records.sample import SampleSummary
from lesion.study.schema import Study

COMMIT_LENGTH = 40
Summaries = dict[str, dict[str, SampleSummary]]
"""By pass (or the atlas), and axis."""


class Model(Record):
    """All about a model that decides a score."""

    weights: str
    """The commit, or a hash of a folder's files."""
    type: str
    dtype: str
    quantization: str | None
    engine: str
    vocabulary: int | None = None
    eos_token_id: list[int] | None = None

    @property
    def revision(self) -> str:
        """A folder has none to pin."""
        return self.weights if len(self.weights) == COMMIT_LENGTH else "main"


class NamedModel(Model):
    name: str


class RunInputs(Record):
    model: Model
    given: dict[str, ExpertSet]
    items: Summaries
    origins: dict[str, Origin] = {}
    """Of the given families that say where they came from."""


class RunRecord(Document):
    study: Study
    layout: Layout
    inputs: RunInputs
    versions: dict[str, str]
    model_location: str
    study_folder: str | None = None
    """What the study's paths are relative to."""
    file_hashes: dict[str, str] = {}
    """Remembered, so that unchanged weights are not read again."""


class Setup(Record):
    """What the engine had settled on when a folder of scores was begun."""

    path: str
    packed: bool
    batch_tokens: int
    decode_tokens: int
    token_noise: float
    notes: list[str] = []


class ScoresRecord(Sealed):
    """`_engine.json`."""

    setup: Setup
    release: str


class RedoneAtlas(Sealed):
    """The atlas was lost after the registration, and mapping it again rounded differently."""

    registered: str
    redone: str
