"""`cards/*.json`: what one expert, or one family, does on a run's atlas text.

A rate counts the times that a token is routed to it: for a family, members a token. A weight is its share of a token's
gate weight: for a family, the mean over its layers. Effects are in nats a token, and positive is worse.
"""

from lesion.core.experts import ExpertSet
from lesion.records.base import Record, Sealed
from lesion.records.registration import Ablation
from lesion.records.verdict import Bounds


class Context(Record):
    """One token in its text."""

    axis: str
    item: str
    position: int
    before: str
    token: str
    """For a token that is part of a character, the whole character."""
    after: str
    weight: float | None
    effect: float | None
    """The rise in this token's own NLL under ablation. None for a token that is not scored."""


class TokenGroup(Record):
    """All tokens at some positions, or of some kind, or with some text."""

    name: str
    tokens: int
    rate: float | None
    weight: float | None
    effect: float | None


class Promoted(Record):
    token: str
    id: int
    score: float
    """In standard deviations over the vocabulary."""


class Companion(Record):
    layer: int
    expert: int
    together: float
    """Its rate on the tokens that the card's experts take."""
    overall: float
    correlation: float


class Replacement(Record):
    layer: int
    expert: int
    share: float
    """Of the tokens that the masked experts took in its layer, those on which it is newly chosen."""


class Card(Sealed):
    name: str
    is_family: bool
    experts: ExpertSet
    operator: Ablation
    items: dict[str, int]
    """Atlas texts, by axis."""
    rate: dict[str, float]
    weight: dict[str, float]
    effect: dict[str, float]
    effect_ci: dict[str, Bounds | None]
    first_token_weight: float
    later_token_weight: float
    only_first_token: bool
    contexts: list[Context]
    """Where it weighs most, one from a text."""
    other_contexts: list[Context]
    """A uniform sample of the other tokens that it takes."""
    hurts: list[Context]
    """The tokens whose NLL rises most, one from a text."""
    positions: list[TokenGroup]
    kinds: list[TokenGroup]
    takes: list[TokenGroup]
    """The tokens that bring it the most weight in all."""
    promotes: list[Promoted]
    fires_with: list[Companion]
    replaced_by: list[Replacement]
    limits: list[str]
    """What could not be measured, and why."""


class SampleText(Record):
    axis: str
    item: str
    pieces: list[str]
    """The text that each token adds."""
