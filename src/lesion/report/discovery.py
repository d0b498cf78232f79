"""What the search tried and found, as sentences, tables and a figure. All of it was measured on atlas text."""

from collections import Counter
from collections.abc import Iterator, Mapping

from matplotlib.figure import Figure

from lesion.core.experts import in_words, pairs
from lesion.core.text import listed, plural
from lesion.records.discovery import Discovery, FirstTokenUse, FoundFamily, Measurement, MemberCheck
from lesion.report.drawing import BLUE, GREY, ORANGE, panels, short

Row = Mapping[str, object]
MOST_PANELS = 12


def sentences(discovery: Discovery) -> Iterator[str]:
    yield _effort(discovery)
    if discovery.proposed:
        yield from _dropped(discovery)
    for name, family in discovery.families.items():
        yield _found(name, family)


def _effort(discovery: Discovery) -> str:
    searched = [each for each in discovery.attempts if each.outcome != "unsearched"]
    groups = sum(len(each.axes) > 1 for each in searched)
    singles = len(searched) - groups
    counts = {f"{singles} single {'axis' if singles == 1 else 'axes'}": singles, plural(groups, "group"): groups}
    targets = listed(words for words, count in counts.items() if count)
    effort = (
        f"The search tried {targets} on atlas text, {'with' if discovery.gradients else 'without'} gradients. "
        f"It ablated {discovery.sets_ablated:,} sets of experts in {discovery.token_passes:,} token passes, "
        f"of a budget of {discovery.budget:,}."
    )
    if discovery.families:
        return effort
    return f"Nothing was found that is worth testing, which does not show that there is no module. {effort}"


def _dropped(discovery: Discovery) -> Iterator[str]:
    reasons = {
        "weak": f"not shown to cost {discovery.least_effect:g} nats",
        "within_null": "too close to random sets",
        "entangled": "not selective",
        "duplicate": "much like other families",
    }
    counts: Mapping[str, int] = Counter(each.outcome for each in discovery.attempts)
    if dropped := [f"{counts[outcome]} {words}" for outcome, words in reasons.items() if counts[outcome]]:
        yield f"It dropped {listed(dropped)}."
    if counts["unsearched"]:
        yield (
            f"The budget did not reach {plural(counts['unsearched'], 'other target')}, whose starting sets looked "
            "worse. A larger `budget` in [families] would."
        )


def _found(name: str, family: FoundFamily) -> str:
    whole = family.curve[-1]
    on = f"{whole.on_target:z.2f} nats" + (" or more" if len(family.axes) > 1 else "")
    sentence = (
        f"On held-back atlas text, the {name} family ({plural(whole.size, 'expert')}) costs {listed(family.axes)} "
        f"{on}, and other axes at most {whole.worst_off_target:z.2f} ({whole.worst_off_axis})."
    )
    if not (second := family.second_seed):
        return sentence
    return (
        f"{sentence} A second seed found {plural(second.measured.size, 'expert')}, {second.shared} of them the same, "
        f"which cost {second.measured.on_target:z.2f} and {second.measured.worst_off_target:z.2f}."
    )


def member_check_sentence(check: MemberCheck) -> str:
    sentence = (
        f"Every expert that the causal estimate chose was ablated alone: {check.ablated} of them, on "
        f"{plural(check.texts, 'atlas text')}. "
        f"Exact effects took the place of {plural(len(check.corrections), 'estimate')}."
    )
    replaced = [f" That put out of the {name} family: {in_words(experts)}." for name, experts in check.replaced.items()]
    return sentence + "".join(replaced)


def first_token_sentence(use: FirstTokenUse) -> str:
    expert = f"Layer {use.layer}'s expert {use.expert}"
    weights = f"{use.first_token:.3f} of the gate weight at a text's first token, and {use.later_tokens:.3f} later on"
    return (
        f"{expert} serves only the first token: it takes {weights}."
        if use.only_first_token
        else f"{expert} takes {weights}."
    )


def tables(discovery: Discovery) -> dict[str, list[Row]]:
    found = discovery.families.items()
    return {
        "search_attempts": [
            {"target": each.name, "outcome": each.outcome, "duplicate_of": each.duplicate_of}
            | _measured(each.measured)
            | {"moves_tried": each.moves_tried, "moves_kept": each.moves_kept, "token_passes": each.token_passes}
            for each in discovery.attempts
        ],
        "search_members": [row for name, family in found for row in _members(name, family)],
        "search_curves": [{"family": name} | _measured(point) for name, family in found for point in family.curve],
        "search_seeds": [
            {"family": name} | _measured(second.measured) | {"shared": second.shared, "jaccard": second.jaccard}
            for name, family in found
            if (second := family.second_seed)
        ],
    }


def _measured(measured: Measurement) -> dict[str, object]:
    return {
        "experts": measured.size,
        "on_target": measured.on_target,
        "worst_off_target": measured.worst_off_target,
        "worst_off_axis": measured.worst_off_axis,
        "ratio": measured.worst_off_target / measured.on_target if measured.on_target > 0 else None,
    }


def _members(name: str, family: FoundFamily) -> Iterator[Row]:
    again = pairs(family.second_seed.experts) if family.second_seed else None
    for rank, member in enumerate(family.members, 1):
        yield {
            "family": name,
            "rank": rank,
            "layer": member.layer,
            "expert": member.expert,
            "part": member.part,
            "in_second_seed": None if again is None else (member.layer, member.expert) in again,
        }


def figure(discovery: Discovery) -> Figure | None:
    """Effect and selectivity against size, for each family."""
    found = list(discovery.families.items())[:MOST_PANELS]
    if not found:
        return None
    drawn, plots = panels([f"{short(name)}, on atlas text" for name, _ in found], 3.4, 2.0)
    for plot, (_, family) in zip(plots, found, strict=True):
        sizes = [0, *(point.size for point in family.curve)]
        plot.plot(sizes, [0, *(point.on_target for point in family.curve)], "o-", color=BLUE, label="on-target")
        off = [0, *(point.worst_off_target for point in family.curve)]
        plot.plot(sizes, off, "s:", color=ORANGE, label="worst off-target")
        if second := family.second_seed:
            effects = second.measured.on_target, second.measured.worst_off_target
            plot.plot([second.measured.size] * 2, effects, "x", color=GREY, label="second seed")
        plot.set(xlabel="members ablated, largest part first", ylabel="effect (nats)")
        plot.xaxis.get_major_locator().set_params(integer=True)
    plots[0].legend()
    return drawn
