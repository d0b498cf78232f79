"""What `lesion prune` wrote."""

from lesion.core.experts import ExpertSet
from lesion.records.base import Record
from lesion.records.keeping import Kept


class Proof(Record):
    """The new checkpoint against the source under the mask. Gaps are in one token's NLL, in nats."""

    dtype: str
    texts: int
    tokens: int
    median_gap: float
    largest_gap: float
    median_effect: float
    """The gap between the source with and without the mask, for scale."""


class Pruned(Record):
    model: str
    commit: str | None
    architecture: str
    out: str
    experts_before: int
    experts_after: int
    bytes_before: int
    bytes_after: int
    dropped: ExpertSet
    """Under the source's numbers, as are the next two."""
    added: ExpertSet = {}
    """Dropped although they are not in the family, to make the counts equal."""
    spared: ExpertSet = {}
    """Kept although they are in the family, to make the counts equal."""
    draft_layers_dropped: bool
    proof: Proof | None
    kept: Kept | None = None
    """The choice and its held-out cost, if experts were kept for an axis."""
