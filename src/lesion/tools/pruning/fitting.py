"""From a family of any shape to the nearest set that a checkpoint can be without."""

from typing import Literal

from lesion.core.errors import LesionError
from lesion.core.experts import ExpertSet, Layout, spans
from lesion.core.removal import as_experts, as_flags, count_by_group, lowest, possible_sizes
from lesion.core.requests import Floats

Fit = Literal["pad", "trim"]
"""Drop more experts than the family has, or fewer."""


def require_prunable(layout: Layout) -> None:
    if layout.hash_layers:
        raise LesionError(
            f"This model cannot be pruned: a table in layers {spans(layout.hash_layers)} sends tokens to every expert, "
            "and all layers must have as many. Mask the experts as the model runs, with lesion.mask."
        )
    if not possible_sizes(layout):
        raise LesionError(f"This model cannot be pruned: its routing needs all {layout.experts} experts of a layer.")


def count_to_drop(layout: Layout, family: ExpertSet, fit: Fit | None) -> int:
    """Experts a layer. An uneven family is refused, with what could be done instead, unless `fit` says which."""
    counts = count_by_group(layout, as_flags(layout, family))
    least, most = int(counts.min()) * layout.groups, int(counts.max()) * layout.groups
    limit = layout.experts - possible_sizes(layout)[0]
    possible: dict[Fit, int] = {}
    if most <= limit:
        possible["pad"] = most
    if least:
        possible["trim"] = min(least, limit)
    if least == most <= limit:
        return most
    if fit in possible:
        return possible[fit]

    size, layers = int(counts.sum()), len(layout.layers)
    if most > limit:
        where = "a layer" if layout.groups == 1 else "a layer, as many from each routing group"
        cause = f"This model cannot route with more than {limit} experts gone from {where}, and the family takes more."
    else:
        where = "MoE layer" if layout.groups == 1 else f"routing group ({layout.groups} a layer)"
        cause = (
            f"A checkpoint has as many experts in every {where}, and this family takes from {counts.min()} to "
            f"{counts.max()}."
        )
    offers = [
        f"--fit pad drops the whole family and {count * layers - size} more, those that do least ({count} a layer)."
        if name == "pad"
        else f"--fit trim drops {count * layers} of the {size} ({count} a layer)."
        for name, count in possible.items()
    ]
    raise LesionError(" ".join([cause, *offers, "lesion.mask masks a family of any shape as the model runs."]))


def fitted(layout: Layout, family: ExpertSet, count: int, worth: Floats) -> ExpertSet:
    """`count` experts a layer: members before others, and within each, those of least `worth` first."""
    return as_experts(layout, lowest(layout, worth, count, first=as_flags(layout, family)))
