"""Random sets to compare a family with. A new null is a function and a row of `NULLS`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from math import ceil

from lesion.core.conditions import OPERATORS
from lesion.core.experts import ExpertSet, Layout, size_of
from lesion.core.hashing import generator
from lesion.families.atlas import Atlas
from lesion.families.selector import Selector, take

ATTEMPTS = 50


@dataclass(frozen=True)
class Template:
    """The family that random sets are modelled on."""

    atlas: Atlas
    selector: Selector
    seed: int
    name: str
    axes: Sequence[str]
    experts: ExpertSet
    part_of: ExpertSet | None = None
    """The whole family, since a part of it can look tied by chance."""

    @property
    def layout(self) -> Layout:
        return self.atlas.layout

    @property
    def tied(self) -> bool:
        """A given family is tied if it looks so, whatever the selector's scope."""
        family = self.part_of or self.experts
        alike = len({tuple(members) for members in family.values()}) == 1
        return alike and (self.selector.tied or len(family) > 1)

    def orders(self, *purpose: str | int) -> dict[int, list[int]]:
        """For each of the family's layers, all but the critical experts in a random order."""
        tied = self.tied
        barring = Selector(scope="tied" if tied else "layer", critical=self.selector.critical)
        orders = {}
        for layer in self.experts:
            barred = barring.barred(layer)
            order = generator(self.seed, *purpose, None if tied else layer).permutation(self.layout.experts)
            orders[layer] = [expert for expert in order.tolist() if expert not in barred]
        return orders


@dataclass(frozen=True)
class Null:
    draw: Callable[[Template, int], ExpertSet]
    description: str
    cost: int
    """The most that all its draws cost together, in passes over the items."""

    def folds(self, draws: int, items: int, accuracy: bool, items_a_draw: int) -> int:
        """Into how many parts the items are cut, each draw being scored on one.

        Random sets differ from each other by more than the error of each one's mean, so many draws on a few items each
        tell more than a few on all. Items that are just right or wrong say little each, so they get the whole cost.
        """
        passes = self.cost
        if draws > self.cost and not accuracy:
            passes = min(passes, ceil(draws / max(1, items // items_a_draw)))
        return min(items, ceil(draws / passes))


def holds_half(draw: ExpertSet, family: ExpertSet) -> bool:
    """Such a draw would show the family's own effect, and not that of chance."""
    shared = sum(len(set(members).intersection(draw.get(layer, ()))) for layer, members in family.items())
    return 2 * shared >= size_of(family)


def fair_draws(draws: Mapping[str, ExpertSet], family: ExpertSet) -> list[str]:
    """The names of those that may stand as a null for this family. None do, if under two would."""
    fair = [name for name, draw in draws.items() if not holds_half(draw, family)]
    return fair if len(fair) >= 2 else []


def size_matched(like: Template, draw: int, avoid: Sequence[ExpertSet] = ()) -> ExpertSet:
    """As many experts in each layer as the family, and if possible not half of it, nor of any set in `avoid`."""
    avoided = [like.experts, *avoid]
    by_chance = sum(len(members) ** 2 for members in like.experts.values()) / like.layout.experts
    hopeless = by_chance > 0.6 * size_of(like.experts)
    for attempt in range(1 if hopeless else ATTEMPTS):
        orders = like.orders("size-matched", draw + 1000 * attempt)
        drawn = {
            layer: sorted(take(like.layout, orders[layer], len(members), like.selector.operator))
            for layer, members in like.experts.items()
        }
        if not any(holds_half(drawn, family) for family in avoided):
            return drawn
    return size_matched(like, draw) if avoid and not hopeless else drawn


def load_matched(like: Template, draw: int) -> ExpertSet:
    """Random experts outside the family that carry as much of its axes' mass, as far as the router allows."""
    layout, family, orders = like.layout, like.experts, like.orders("load-matched", like.name, draw)
    mass = like.atlas.mass_of(like.axes)
    drawn: ExpertSet = {}
    owed = 0.0  # what one layer misses or overshoots, the next makes up
    for layers in [list(family)] if like.tied else [[layer] for layer in family]:
        load, own = mass[[layout.layers.index(layer) for layer in layers]].sum(0).tolist(), set(family[layers[0]])
        owed += sum(load[expert] for expert in sorted(own))
        chosen: list[int] = []
        for expert in orders[layers[0]]:
            wanted = expert not in own and 0 < load[expert] < 2 * owed
            if wanted and not OPERATORS[like.selector.operator].fault(layout, [*chosen, expert]):
                chosen.append(expert)
                owed -= load[expert]
        if chosen:
            drawn |= dict.fromkeys(layers, sorted(chosen))
    return drawn


SIZE_MATCHED = Null(size_matched, "random sets with as many experts in each layer", cost=10)
"""The null of the rules. It is scored on every axis."""
NULLS = {
    "load_matched": Null(load_matched, "random sets that carry as much of the axis's gate weight", cost=5),
}
"""Further nulls. They are scored on the family's own axes, are reported beside the rules, and change none."""
