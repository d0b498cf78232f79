"""Random sets to compare a family with."""

from typing import Any

import numpy as np

from lesion.core.experts import ExpertSet, Layout
from lesion.core.hashing import generator
from lesion.families.atlas import Atlas
from lesion.families.selector import Selector, fill

LOAD_TOLERANCE = 0.1


def is_tied(family: ExpertSet, selector: Selector) -> bool:
    """A given family is tied if it looks so, whatever the selector's scope."""
    return len({tuple(members) for members in family.values()}) == 1 and (selector.tied or len(family) > 1)


def random_orders(layout: Layout, like: ExpertSet, selector: Selector, *purpose: Any) -> dict[int, list[int]]:
    """For each layer of `like`, all but the critical experts in a random order."""
    tied = is_tied(like, selector)
    barring = Selector(scope="tied" if tied else "layer", critical=selector.critical)
    orders = {}
    for layer in like:
        barred = barring.barred(layer)
        order = generator(*purpose, None if tied else layer).permutation(layout.experts).tolist()
        orders[layer] = [expert for expert in order if expert not in barred]
    return orders


def size_matched(layout: Layout, family: ExpertSet, selector: Selector, seed: int, draw: int) -> ExpertSet:
    """Depends only on the family's shape, so families of one shape share their draws."""
    orders = random_orders(layout, family, selector, seed, "size-matched", draw)
    return {layer: sorted(fill(layout, orders[layer], len(members))) for layer, members in family.items()}


def load_matched(atlas: Atlas, axis: str, family: ExpertSet, selector: Selector, seed: int, draw: int) -> ExpertSet:
    """Random experts outside the family that carry as much of the axis's mass, as far as the router allows."""
    layout, mass = atlas.layout, atlas.mass[atlas.axes.index(axis)]
    orders = random_orders(layout, family, selector, seed, "load-matched", axis, draw)
    drawn: ExpertSet = {}
    owed = 0.0  # what one layer misses or overshoots, the next makes up
    for layers in [list(family)] if is_tied(family, selector) else [[layer] for layer in family]:
        load, own = mass[[layout.layers.index(layer) for layer in layers]].sum(0), family[layers[0]]
        owed += load[own].sum()
        chosen: list[int] = []
        for expert in orders[layers[0]]:
            if expert not in own and 0 < load[expert] < 2 * owed and not layout.mask_fault([*chosen, expert]):
                chosen.append(expert)
                owed -= load[expert]
        drawn |= dict.fromkeys(layers if chosen else [], sorted(chosen))
    return drawn


def gross_outliers(effects: list[float], least: float) -> list[int]:
    """Draws that stand over the median by `least` and by six robust standard deviations."""
    above = np.array(effects) - np.median(effects)
    return np.nonzero(above > max(least, 6 * 1.4826 * float(np.median(np.abs(above)))))[0].tolist()
