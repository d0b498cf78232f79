"""What the commands that write no run folder answer."""

from typing import Annotated

from lesion.core.experts import ExpertSet, Layout
from lesion.records.atlas import AtlasSummary, ByPair
from lesion.records.base import PASS, Record
from lesion.records.family import Profile
from lesion.records.verdict import Bounds, Outcome, VerdictName

Setting = str | int | float | bool | list[int] | None


class FoundFamilies(AtlasSummary):
    families: dict[str, ExpertSet]
    targets: dict[str, list[str]]
    model: str
    layout: Layout
    method: str
    scope: str
    size: int
    exclude: list[int]
    layers: list[int] | None
    critical: ExpertSet
    screened: bool
    registered: list[str]
    profiles: dict[str, Profile]
    overlap: ByPair
    exported: list[str] = []


class PassInBrief(Record):
    outcome: Outcome
    on_target: float
    on_target_ci: Bounds
    null_band: float
    worst_off_target: float
    worst_off_axis: str
    point_rule: bool
    ci_rule: bool
    excess_rule: bool


class ComparedFamily(Record):
    verdict: list[VerdictName | None]
    overlap_with_first: list[float | None]
    passes: dict[str, list[PassInBrief | None]]


class Flip(Record):
    family: str
    pass_name: Annotated[str | None, PASS]
    what: str
    values: list[str | bool | None]


class ComparedRuns(Record):
    """Each list has an entry for each run, in order, and None where a run lacks the family or pass."""

    runs: list[str]
    differences: dict[str, list[Setting]]
    same_items: bool
    families: dict[str, ComparedFamily]
    flipped: list[Flip]


class Work(Record):
    axes: int
    items: int
    conditions: int
    """The most on any one axis."""
    token_passes: int
    generated: int = 0


class Estimate(Record):
    model: str
    layers: int
    experts: int
    active: int
    work: dict[str, Work]
    """For the atlas and each pass."""
    further_work: dict[str, int]
    """By stage, the most token passes that it can take. What is found on the way decides how many."""
    seeds: int
    token_passes: int
    upper_bound: bool
    device: str
    streamed: bool
    weights_bytes: int
    memory_bytes: int
    available_bytes: int | None
    """None where this machine lacks the devices, and then so are the speed and the time."""
    tokens_per_second: float | None
    seconds: float | None
    generates: bool
    notes: list[str]
    examples: list[str]
    """One item of each source, as it will be scored."""


class Rate(Record):
    count: int
    of: int
    rate: float
    ci: Bounds


class Verification(Record):
    ok: bool
    faults: dict[str, str | None]


class Stop(Record):
    """A run that was stopped before its tests."""

    out: str
    until: str
    hash: str | None = None
    families: dict[str, ExpertSet] | None = None
    critical: ExpertSet | None = None


class WrittenStudy(Record):
    study: str
    passes: list[str]
    missing: list[str]
    notes: list[str]
