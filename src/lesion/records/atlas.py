"""What the routing shows by itself."""

from lesion.core.experts import ExpertSet
from lesion.records.base import Record

ByPair = dict[str, float | None]
"""Under keys such as `ar|zh`."""


class Separation(Record):
    within: dict[str, float]
    """By domain, the mean Jaccard index of its axes."""
    domain: str | None = None
    across: float | None = None
    """The mean index of `domain`'s axes with all others."""
    gap: float | None = None
    gap_ci: tuple[float, float] | None = None
    shuffled_gap: float | None = None
    shuffled_gap_range: tuple[float, float] | None = None


class AtlasSummary(Record):
    axes: list[str]
    coverage: dict[str, dict[int, float]]
    """By axis, the share that its top so many experts carry."""
    shared_core: list[int]
    near_dead: list[int]
    shared_core_by_layer: ExpertSet
    near_dead_by_layer: ExpertSet
    jaccard: ByPair
    correlation: ByPair
    separation: Separation
