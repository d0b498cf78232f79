"""Effect against the number of experts ablated."""

from collections.abc import Sequence
from math import ceil

from lesion.analysis.rules import CLAIMS, FAILED
from lesion.core.conditions import Condition
from lesion.core.errors import LesionError
from lesion.core.text import listed
from lesion.families.selector import best
from lesion.followups.subject import Subject
from lesion.records.followup import Experiment, FollowUpResult

CORE_SIXTEENTHS = (1, 2, 3, 4)
FULL_EFFECT = 0.9


def design(subject: Subject, sizes: Sequence[int] | None = None) -> Experiment:
    layout, operator, ranked = subject.atlas.layout, subject.registration.operator, subject.ranked()
    most, own_size = min(map(len, ranked.values())), max(map(len, subject.family.values()))
    routable = layout.experts - layout.active
    if layout.active_groups < layout.groups:  # an unlucky order fills one group first, and random draws must fit too
        routable = min(routable, layout.experts - layout.groups * max(2, ceil(layout.active / layout.active_groups)))
    if operator == "mask":
        most = min(most, routable)
    if sizes and not all(1 <= size <= most for size in sizes):
        raise LesionError(f"Sizes must be from 1 to {most} experts a layer: the router needs the rest.")
    top = min(most, routable)
    chosen = sorted(set(sizes or [*(2**power for power in range(top.bit_length())), min(own_size, most), top]))
    shared = subject.preferences(subject.atlas.share(subject.selector.tied).min(0))
    core_sizes = sorted({min(most, max(1, layout.experts * part // 16)) for part in CORE_SIXTEENTHS})
    for series, order, steps in (("family", ranked, chosen), ("shared core", shared, core_sizes)):
        for size in steps:
            experts = best(layout, order, size, operator)
            # Both series share the draws of one size, which are made to suit the family's.
            draws = subject.random_like(best(layout, ranked, size, operator), str(size), operator)
            subject.add(series, size, Condition(f"{series}:{size}", experts, operator), draws, series == "family")
    return subject.experiment("dose", {"sizes": chosen})


def findings(result: FollowUpResult) -> FollowUpResult:
    steps = {int(step.at): step for step in result.steps if step.series == "family"}
    # Beyond its real size, a family gains only what random experts would add.
    excess = {size: result.on_target(step).excess or 0.0 for size, step in steps.items()}
    full = [size for size in steps if excess[size] >= FULL_EFFECT * max(excess.values()) > 0]
    found = {
        "smallest_modular": min((size for size, step in steps.items() if step.outcome == "modular"), default=None),
        "smallest_specific": min((size for size, step in steps.items() if step.outcome in CLAIMS), default=None),
        "full_effect_at": min(full, default=None) if any(step.over_null for step in steps.values()) else None,
    }
    return result.model_copy(update=found)


def summary(result: FollowUpResult) -> str:
    steps = [step for step in result.steps if step.series == "family"]
    unresolved = [str(step.at) for step in steps if step.outcome not in FAILED]
    if result.smallest_modular:
        sentence = f"{result.family} is first modular at {result.smallest_modular} experts a layer."
    elif result.smallest_specific:
        sentence = f"{result.family} is first specific at {result.smallest_specific} experts a layer."
    elif len(unresolved) == len(steps):
        sentence = f"{result.family} is unresolved at every size tried."
    elif unresolved:
        sentence = f"{result.family} is unresolved at {listed(unresolved)} experts a layer, and refuted at the rest."
    else:
        sentence = f"{result.family} is refuted at every size tried."
    if result.full_effect_at:
        sentence += f" Its effect over random sets is 90% complete at {result.full_effect_at}."
    return sentence
