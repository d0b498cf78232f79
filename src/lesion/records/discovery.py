"""What a search found on atlas text. Effects are in nats a token, and exploratory: the test items confirm them."""

from typing import Literal

from lesion.core.experts import ExpertSet, from_pairs
from lesion.records.base import Record

Outcome = Literal["promising", "weak", "within_null", "entangled", "duplicate", "unsearched"]
"""Worth testing; under the least effect; no more than random sets; not selective; much like a better family; or
ranked too low by its starting set for the budget to reach it."""


class Measurement(Record):
    """One set of experts, ablated on held-back atlas text."""

    size: int
    effects: dict[str, float]
    """On each axis of the domain."""
    on_target: float
    """The weakest member's."""
    worst_off_target: float
    worst_off_axis: str


class Member(Record):
    layer: int
    expert: int
    part: float
    """The mean of `parts`."""
    parts: dict[str, float]
    """On each target axis, how much of the family's effect is lost when this member alone is restored."""


class SecondSeed(Record):
    """The same search, with the atlas split another way."""

    experts: ExpertSet
    measured: Measurement
    shared: int
    jaccard: float


class FoundFamily(Record):
    axes: list[str]
    domain: str
    members: list[Member]
    """Largest part first."""
    curve: list[Measurement]
    """Of the first members, at growing sizes. The last is the whole family."""
    second_seed: SecondSeed | None = None
    """None if the budget ran out."""

    @property
    def experts(self) -> ExpertSet:
        return from_pairs((member.layer, member.expert) for member in self.members)


class Attempt(Record):
    """One axis or group that was tried."""

    name: str
    axes: list[str]
    domain: str
    outcome: Outcome
    duplicate_of: str | None = None
    experts: ExpertSet
    measured: Measurement
    random_means: dict[str, float] | None = None
    """The mean effect of a few random sets of the same shape, if it came to that."""
    moves_tried: int = 0
    moves_kept: int = 0
    token_passes: int


class Discovery(Record):
    families: dict[str, FoundFamily]
    """To register, by name: an axis, a group of the study, or axes joined by `+`."""
    attempts: list[Attempt]
    proposed: bool
    """Whether the targets came from the atlas, and only promising ones were kept."""
    gradients: bool
    least_effect: float
    max_experts: int
    budget: int
    token_passes: int
    sets_ablated: int


class Correction(Record):
    """An expert whose estimate ablation put in doubt, and that was then ablated on all atlas text."""

    layer: int
    expert: int
    estimated: dict[str, float]
    measured: dict[str, float]


class MemberCheck(Record):
    """Every member of the `causal` families, ablated alone."""

    ablated: int
    texts: int
    corrections: list[Correction]
    replaced: dict[str, ExpertSet]
    """For each family, the experts that the estimate chose and the corrections put out."""


class FirstTokenUse(Record):
    """An expert's mean part of its layer's gate weight."""

    layer: int
    expert: int
    first_token: float
    later_tokens: float
    only_first_token: bool
