from typing import Literal

from lesion.records.base import Record

Unit = Literal["nats", "accuracy"]


class SampleSummary(Record):
    """What was drawn for one axis of the atlas or of a pass, and what was left out. It is registered."""

    metric: str
    unit: Unit
    chance: float
    corpus: str
    """A hash of the source's contents."""
    asked: int
    items: int
    groups: int
    tokens: int
    cut: int
    left_out: dict[str, int]
    fingerprints: dict[str, str]
    """By item id, in the order of drawing."""
    metric_code: str | None = None
    """A hash of the functions given to `add_metric`."""
    read_as: str = ""
    """A sentence on how the source was read, and which of its columns were not used."""
    commit: str | None = None
    """Of a Hub data set."""
    available: int | None = None
    """About how many usable items the source has in all. Unknown where only a part of it was read."""
