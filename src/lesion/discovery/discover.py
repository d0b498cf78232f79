"""Screen the targets, search for each one's family, keep those worth testing, and describe them."""

from collections.abc import Mapping, Sequence

from lesion.core.progress import Progress
from lesion.discovery.assessment import DRAWS, assess, duplicates_among
from lesion.discovery.budget import Workload
from lesion.discovery.description import CURVE_POINTS, agreement, describe
from lesion.discovery.meter import Meter
from lesion.discovery.probe import Probe
from lesion.discovery.proposals import propose
from lesion.discovery.search import Search
from lesion.discovery.space import Space, Target
from lesion.records.discovery import Attempt, Discovery, FoundFamily, Outcome, SecondSeed


def discover(
    probe: Probe,
    space: Space,
    targets: Mapping[str, Sequence[str]],
    proposing: bool,
    budget: int | None = None,
    progress: Progress | None = None,
) -> Discovery:
    """`targets` gives the axes of each named target.

    Without `proposing`, each of them gets a family, however poor. With it, they are tried beside every axis and the
    groups that the atlas suggests, and only promising families are kept.
    """
    lengths = {axis: [space.lengths[text] for text in space.texts_of(axis)] for axis in space.atlas.axes}
    workload = Workload(lengths, space.domains, targets, proposing, probe.gradients)
    budget, progress = workload.price(budget), progress or Progress()
    with progress.stage("Search", budget) as advance:
        meter = Meter(probe, space, advance)
        named = [space.target(name, axes) for name, axes in targets.items()]
        campaign = Campaign(meter, workload, budget)
        campaign.search_all(propose(space, targets) if proposing else named)
        families = campaign.finish()
        advance(max(0, budget - meter.spent))
    return Discovery(
        families={name: families[name] for name in (families if proposing else targets)},
        attempts=list(campaign.attempts.values()),
        proposed=proposing,
        gradients=probe.gradients,
        least_effect=space.least_effect,
        max_experts=space.most,
        budget=budget,
        token_passes=meter.spent,
        sets_ablated=meter.sets_ablated,
    )


class Campaign:
    def __init__(self, meter: Meter, workload: Workload, budget: int) -> None:
        self.meter, self.workload, self.budget = meter, workload, budget
        self.attempts: dict[str, Attempt] = {}
        self.described: dict[Search, FoundFamily] = {}

    def search_all(self, targets: Sequence[Target]) -> None:
        """The likeliest first, since a small budget does not reach them all."""
        searches, proposing = [self._start(target, seed=0) for target in targets], self.workload.proposing
        for search in sorted(searches, key=lambda each: -each.promise):
            # Each family that is kept is owed a search from a second seed.
            owed = sum(each.allowance for each in self.described.keys() - self._duplicates().keys())
            if proposing and self.meter.spent - search.spent + owed + 2 * search.allowance > self.budget:
                self._record(search, "unsearched")
                continue
            search.run(DRAWS + CURVE_POINTS, may_give_up=proposing)
            outcome, random_means = assess(search)
            self._record(search, outcome, random_means)
            if outcome == "promising" or not proposing:
                self.described[search] = describe(search)

    def finish(self) -> dict[str, FoundFamily]:
        families, duplicates = {}, self._duplicates()
        for search, family in self.described.items():
            name = search.target.name
            if original := duplicates.get(search):
                change = {"outcome": "duplicate", "duplicate_of": original.target.name}
                self.attempts[name] = self.attempts[name].model_copy(update=change)
            else:
                families[name] = family.model_copy(update={"second_seed": self._repeat(search)})
        return families

    def _duplicates(self) -> dict[Search, Search]:
        return duplicates_among(list(self.described)) if self.workload.proposing else {}

    def _repeat(self, first: Search) -> SecondSeed | None:
        if self.meter.spent + first.allowance > self.budget:
            return None
        second = self._start(first.target, seed=1)
        second.run(reserve=0)
        return agreement(first, second)

    def _start(self, target: Target, seed: int) -> Search:
        allowance = self.workload.allowance(target.domain, self.budget)
        return Search(self.meter, target, self.workload.tokens(target.domain, allowance), allowance, seed)

    def _record(self, search: Search, outcome: Outcome, random_means: dict[str, float] | None = None) -> None:
        target = search.target
        measured = search.measure([search.members], glimpsed=outcome == "unsearched")[0]
        self.attempts[target.name] = Attempt(
            name=target.name,
            axes=list(target.on),
            domain=target.domain,
            outcome=outcome,
            experts=search.space.as_set(search.members),
            measured=measured,
            random_means=random_means,
            moves_tried=search.moves_tried,
            moves_kept=search.moves_kept,
            token_passes=search.spent,
        )
