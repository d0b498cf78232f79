"""Screen the targets, search for each one's family, keep those worth testing, and describe them."""

from collections.abc import Mapping, Sequence

from lesion.core.progress import Progress
from lesion.discovery.assessment import DRAWS, assess
from lesion.discovery.budget import Workload
from lesion.discovery.description import CURVE_POINTS, describe
from lesion.discovery.meter import Meter
from lesion.discovery.probe import Probe
from lesion.discovery.proposals import propose
from lesion.discovery.search import Search
from lesion.discovery.space import Space, Target
from lesion.records.discovery import Attempt, Discovery, Outcome

DUPLICATE = 0.5
"""Of the smaller of two families."""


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
        campaign = Campaign(meter, workload, budget, progress)
        campaign.search_all(propose(space, targets) if proposing else named)
        families = {each.target.name: describe(each, campaign.repeat(each)) for each in list(campaign.kept)}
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
    def __init__(self, meter: Meter, workload: Workload, budget: int, progress: Progress) -> None:
        self.meter, self.workload, self.budget, self.progress = meter, workload, budget, progress
        self.attempts: dict[str, Attempt] = {}
        self.kept: list[Search] = []
        """Each is still owed a search from a second seed."""

    def search_all(self, targets: Sequence[Target]) -> None:
        """The likeliest first, since a small budget does not reach them all."""
        searches = [self._start(target, seed=0) for target in targets]
        for search in sorted(searches, key=lambda each: -each.promise):
            owed = sum(each.allowance for each in self.kept)
            if self.workload.proposing and self.meter.spent + owed + 2 * search.allowance > self.budget + search.spent:
                self._record(search, "unsearched")
                continue
            search.run(DRAWS + CURVE_POINTS, may_give_up=self.workload.proposing)
            outcome, random_means = assess(search)
            self._record(search, outcome, random_means)
            if outcome == "promising" or not self.workload.proposing:
                self._keep(search)

    def repeat(self, first: Search) -> Search:
        second = self._start(first.target, seed=1)
        second.run(reserve=0)
        return second

    def _start(self, target: Target, seed: int) -> Search:
        allowance = self.workload.allowance(target.domain, self.budget)
        return Search(self.meter, target, self.workload.tokens(target.domain, allowance), allowance, seed)

    def _keep(self, search: Search) -> None:
        """Of families that are much alike, only the best is worth a null of its own."""
        alike = [each for each in self.kept if self.workload.proposing and _are_alike(each, search)]
        best = max([*alike, search], key=lambda each: each.score)
        for each in alike if best is search else [search]:
            duplicate = {"outcome": "duplicate", "duplicate_of": best.target.name}
            self.attempts[each.target.name] = self.attempts[each.target.name].model_copy(update=duplicate)
        if best is search:
            search.parts()  # now, out of its own allowance
            self.kept = [*(each for each in self.kept if each not in alike), search]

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


def _are_alike(first: Search, second: Search) -> bool:
    """Families for different axes may share experts and still make different claims."""
    shared = len(first.members & second.members) / min(len(first.members), len(second.members))
    return bool(set(first.target.on) & set(second.target.on)) and shared >= DUPLICATE
