"""`registration.json`: all that was decided before the first test."""

from typing import Literal

from lesion.core.experts import ExpertSet, Layout
from lesion.records.base import Record, Sealed
from lesion.records.discovery import Discovery, FirstTokenUse, MemberCheck
from lesion.records.family import FamilyNotes
from lesion.records.run import NamedModel, Summaries
from lesion.study.schema import Rules, Study

Ablation = Literal["mask", "zero"]


class Candidate(Record):
    """An expert that was screened as critical."""

    layer: int
    expert: int
    output_ratio: float
    effects: dict[str, float]
    """On the axes tried."""


class CausalCheck(Record):
    """How the causal atlas was made, and how well an estimate agrees with real ablations."""

    estimate: Literal["fast", "exact"]
    checked_experts: int | None = None
    spearman: float | None = None
    mass_spearman: float | None = None
    members: MemberCheck | None = None


class Survey(Record):
    """What was measured on atlas text."""

    critical: ExpertSet = {}
    critical_candidates: list[Candidate] = []
    critical_use: list[FirstTokenUse] = []
    causal: CausalCheck | None = None
    discovery: Discovery | None = None
    shuffled_discovery: Discovery | None = None


class FurtherNull(Record):
    draws: dict[str, dict[str, ExpertSet]]
    """By family, and then by the draw's name."""
    folds: dict[str, int]
    """For each pass that it runs on."""


class Design(Record):
    """The sets of experts to test."""

    targets: dict[str, list[str]]
    """The axes that each family is said to own."""
    families: dict[str, ExpertSet]
    shuffled_families: dict[str, ExpertSet]
    null_draws: dict[str, ExpertSet]
    null_of: dict[str, list[str]]
    """The draws for each condition under test."""
    null_folds: dict[str, int]
    """By pass. Of n folds, the i-th draw of a list is scored on every n-th item, from item i modulo n on."""
    further_nulls: dict[str, FurtherNull]


class Registration(Design, Survey, Sealed):
    model: NamedModel
    layout: Layout
    study: Study
    operator: Ablation
    rules: Rules
    atlas_hash: str
    family_notes: dict[str, FamilyNotes]
    items: Summaries
