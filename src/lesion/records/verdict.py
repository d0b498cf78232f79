"""`verdict.json`. Effects are in nats a token or in accuracy lost, and positive is worse."""

from typing import Annotated, Literal

from pydantic import ConfigDict

from lesion.core.experts import ExpertSet
from lesion.records.atlas import AtlasSummary, ByPair
from lesion.records.base import PASS, Document, Record
from lesion.records.discovery import Discovery, FirstTokenUse
from lesion.records.family import FamilyNotes
from lesion.records.registration import Ablation, CausalCheck
from lesion.records.run import NamedModel
from lesion.records.sample import Unit
from lesion.study.schema import Rules

Outcome = Literal["uninformative", "modular", "specific", "boundary", "within_null", "entangled", "inconclusive"]
VerdictName = Literal["robust", "modular", "specific", "fragile", "inconclusive", "not_modular"]
Bounds = tuple[float, float]


class Effect(Record):
    """Of one condition on one axis. The rest is None where it has no random sets."""

    effect: float
    ci: Bounds
    null_mean: float | None = None
    null_band: float | None = None
    excess: float | None = None
    """The effect less `null_mean`."""
    excess_ci: Bounds | None = None
    null_multiple: float | None = None
    """The effect over `null_mean`, where random sets are shown to do harm."""
    from_failures: float | None = None
    """The part of an effect on generated answers that is answers newly unparsed, cut off or timed out."""


class Judgement(Record):
    """The rules applied to one condition in one pass. For a group, the on-target figures are its weakest member's."""

    outcome: Outcome
    on_axes: list[str]
    on_axis: str
    on_target: float
    on_target_ci: Bounds
    on_excess: float
    null_band: float
    null_band_ci: Bounds
    null_quantile: float
    null_p: float
    null_effects: list[float]
    over_null: bool
    """Every member's effect is over its band, and shown to be over 0."""
    worst_off_target: float
    worst_off_axis: str
    worst_off_target_ci: Bounds
    worst_off_upper: float
    worst_off_excess: float
    worst_excess_axis: str
    effects: dict[str, Effect]
    """On each axis of the domain."""
    point_rule: bool
    ci_rule: bool
    excess_rule: bool
    entangled_with: list[str]
    """Axes shown to lose more than the allowed part of the on-target excess, the clearest first."""
    deciding_axes: list[str]
    """Left out of the comparison, these would make the outcome `specific` or `modular`."""
    no_room: list[str]
    """Axes too near chance to fall by the allowed part of the on-target effect, which so cannot count as spared."""
    sturdier_axes: list[str]
    """Where a rule holds: axes that pass it only because random sets harm them less too."""
    dissents: bool
    """It is `inconclusive`, not for want of items: a clear module would have shown, and the estimates fail."""
    corrected_outcome: Outcome
    survives_correction: bool
    uninformative_because: str | None
    items: int
    items_to_settle: int | None
    """For an open outcome, where more items are likely to close it."""
    numerical_noise: float | None
    within_noise: bool
    by_unit: dict[str, Outcome]
    by_threshold: dict[str, Outcome]


class NullResult(Record):
    """A family against a further null. For a group, the member that comes off worst."""

    band: float
    effects: list[float]
    beaten: bool
    mass: float
    matched: bool
    """The draws carry as much gate weight as the family."""
    size: float


class PassResult(Judgement):
    """Each further null adds a key of its own name, such as `load_matched`."""

    model_config = ConfigDict(extra="allow")
    __pydantic_extra__: dict[str, NullResult]

    metric: str
    unit: Unit
    corpus: str
    operator: Ablation
    baseline: float
    ablated: float
    baseline_perplexity: float | None
    ablated_perplexity: float | None
    items_available: int | None
    """In the smallest source of the comparison."""
    shares_items_with: list[str]
    """Other passes that test the family on some of the same text, and so are no second measurement."""

    @property
    def further_nulls(self) -> dict[str, NullResult]:
        return self.__pydantic_extra__


class FamilyResult(FamilyNotes):
    verdict: VerdictName
    flips: list[str]
    passes: dict[str, PassResult]
    by_seed: dict[int, VerdictName | None] = {}
    """None where a seed's own discovery did not register the family."""


class FailureRates(Record):
    unparsed: float
    cut_off: float
    timed_out: float


class AxisResult(Record):
    metric: str
    unit: Unit
    items: int
    groups: int
    cut: int
    left_out: dict[str, int]
    source: str
    baseline: float
    effects: dict[str, Effect]
    """By condition, such as `family:ar`."""
    failure_rates: dict[str, FailureRates] | None


class Outlier(Record):
    pass_name: Annotated[str, PASS]
    axis: str
    draw: str
    effect: float


class AtlasResult(AtlasSummary):
    family_overlap: ByPair
    causal: CausalCheck | None
    redone: bool


class Change(Record):
    """What today's rules say otherwise than the verdict that an earlier release stored."""

    family: str
    pass_name: Annotated[str | None, PASS]
    before: str
    after: str


class Verdict(Document):
    registration: str
    model: NamedModel
    operator: Ablation
    rules: Rules
    families: dict[str, FamilyResult]
    critical: ExpertSet
    critical_use: list[FirstTokenUse]
    discovery: Discovery | None
    passes: dict[str, dict[str, AxisResult]]
    negative_controls: dict[str, dict[str, PassResult]]
    outliers: list[Outlier]
    too_small_to_publish: bool
    atlas: AtlasResult
    changes: list[Change] | None
    """None where no earlier release has judged the run."""


class EarlierPass(Record):
    model_config = ConfigDict(extra="ignore")
    outcome: str


class EarlierFamily(Record):
    model_config = ConfigDict(extra="ignore")
    verdict: str
    passes: dict[str, EarlierPass]


class EarlierVerdict(Document):
    """The words of a verdict of any release."""

    model_config = ConfigDict(extra="ignore")
    families: dict[str, EarlierFamily]
