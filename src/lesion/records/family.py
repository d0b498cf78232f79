"""A family outside its run."""

from lesion.core.experts import ExpertSet
from lesion.records.base import Document, Record


class Origin(Record):
    """How a family came to be chosen."""

    exploratory: bool = False
    """It was chosen when test results could be known."""
    history: list[str] = []
    """A sentence for each step, oldest first."""
    seen: list[str] | None = None
    """The marks of every item that its choice could draw on. None if that is not known."""


class FamilyFile(Origin, Document):
    model: str
    axis: str
    axes: list[str] = []
    """The axis, or the members of the group."""
    experts_per_layer: int
    experts: ExpertSet
    ranked: list[tuple[int, int]] = []
    """Layer and expert, the strongest first."""


class Profile(Record):
    """What routing says of a family. Empty where the atlas lacks its axis."""

    mass: float | None = None
    """The part of its axes' gate weight that it carries."""
    mean_lift: float | None = None
    favouring: int | None = None
    """Members that its axes use more than any other axis does."""


class FamilyNotes(Profile):
    """What is known of a family before its test."""

    axes: list[str]
    given: bool
    size: int
    critical_members: ExpertSet
    stability: float | None
    exploratory: bool = False
    history: list[str] = []
    picked_on: dict[str, int] | None = {}
    """By pass, the test items that its choice could draw on. None if that is not known."""
