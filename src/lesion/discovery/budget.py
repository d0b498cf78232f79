"""What a discovery may spend, in token passes, and how that is shared between searches.

A sample is some texts of each axis of a domain. One step of a search passes over about five of them.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import ceil

from lesion.core.errors import LesionError
from lesion.discovery.proposals import most_targets
from lesion.discovery.split import HELD_BACK

LEAST_TOKENS, USUAL_TOKENS = 128, 1024
"""For each axis in a sample."""
SAMPLES, LEAST_SAMPLES = 80, 40
"""For one search."""
WITHOUT_GRADIENTS = 3
"""Times as many samples."""
SCREENING_SAMPLES = 2
KEPT_PART = 1 / 3
"""Of the proposals: so many are expected to be kept, and searched for again from a second seed."""


@dataclass(frozen=True)
class Workload:
    """All that a price depends on. It is known before the model loads."""

    lengths: Mapping[str, Sequence[int]]
    """Tokens in each atlas text, by axis."""
    domains: Mapping[str, Sequence[str]]
    targets: Mapping[str, Sequence[str]]
    """The axes of each named target."""
    proposing: bool
    """Whether discovery proposes further targets, and keeps only the promising."""
    gradients: bool

    def price(self, budget: int | None = None) -> int:
        """The most that will be spent: `budget` if it is enough, or else the default."""
        least = self._least()
        if budget is None:
            return max(least, ceil(sum(self._searches(domain) * self._usual(domain) for domain in self.domains)))
        if budget < least:
            raise LesionError(
                f"A search budget of {budget:,} token passes is too small for these axes and texts. "
                f"Give at least {least:,}, or use fewer axes or shorter atlas texts."
            )
        return budget

    def allowance(self, domain: str, budget: int) -> int:
        """For one search in this domain."""
        usual = sum(self._searches(each) * self._usual(each) for each in self.domains)
        return max(int(budget * self._usual(domain) / usual), LEAST_SAMPLES * self._sample(domain, LEAST_TOKENS))

    def tokens(self, domain: str, allowance: int) -> int:
        """For each axis in a sample."""
        return max(LEAST_TOKENS, allowance // (self._samples() * len(self.domains[domain])))

    def _least(self) -> int:
        """Named targets are all searched twice. Proposals are all screened, and the best is searched twice."""
        smallest = {domain: self._sample(domain, LEAST_TOKENS) for domain in self.domains if self._targets(domain)}
        if not self.proposing:
            return sum(2 * self._targets(domain) * LEAST_SAMPLES * size for domain, size in smallest.items())
        screening = sum(self._targets(domain) * SCREENING_SAMPLES * size for domain, size in smallest.items())
        return screening + 2 * LEAST_SAMPLES * max(smallest.values(), default=0)

    def _targets(self, domain: str) -> int:
        axes = self.domains[domain]
        named = sum(set(members) <= set(axes) for members in self.targets.values())
        return named + (most_targets(len(axes)) if self.proposing else 0)

    def _searches(self, domain: str) -> float:
        return self._targets(domain) * (1 + (KEPT_PART if self.proposing else 1))

    def _samples(self) -> int:
        return SAMPLES if self.gradients else SAMPLES * WITHOUT_GRADIENTS

    def _usual(self, domain: str) -> int:
        return self._samples() * self._sample(domain, USUAL_TOKENS)

    def _sample(self, domain: str, tokens: int) -> int:
        """A sample has at least two texts of each axis, and no more than are held back."""
        by_axis = (self.lengths[axis] for axis in self.domains[domain])
        return ceil(sum(max(2 * max(each), min(tokens, HELD_BACK * sum(each))) for each in by_axis))
