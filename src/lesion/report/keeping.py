"""`lesion keep`'s result in words, for the terminal and a pruned model's card."""

from statistics import fmean

from lesion.records.keeping import Cost, Kept
from lesion.records.verdict import Effect
from lesion.report.console import say, table

OWN = "swaps"
NAMES = {OWN: "these experts", "frequency": "by frequency", "reap": "by REAP"}
LEGEND = (
    "Costs are the rise in NLL in nats a token, or the fall in accuracy, on items that the choice never saw, with 95% "
    "intervals. Every choice keeps as many experts, the critical ones among them."
)


def _shown(effect: Effect) -> str:
    return f"{effect.effect:z.3f} [{effect.ci[0]:z.3f}, {effect.ci[1]:z.3f}]"


def cost_table(kept: Kept) -> tuple[list[str], list[list[str]]]:
    """The axes that the experts were kept for come first."""
    methods = list(kept.choice.dropped)
    rows = [
        [
            *(cost.axis, cost.pass_name, cost.unit, str(cost.items), f"{cost.baseline:.3f}"),
            *(_shown(cost.effects[name]) for name in methods),
            f"{fmean(cost.random):z.3f}",
        ]
        for cost in sorted(kept.costs, key=lambda cost: cost.axis not in kept.on_axes)
    ]
    return ["axis", "pass", "unit", "items", "whole model", *(NAMES[name] for name in methods), "at random"], rows


def conclusions(kept: Kept) -> list[str]:
    choice = kept.choice
    how = (
        f"the ranking by {choice.start}, and {sum(each.swaps for each in choice.rounds)} swaps that ablation confirmed"
    )
    lines = [f"The {kept.keep} experts a layer were chosen on atlas text for {kept.axis}: {how}."]
    if not choice.gradients:
        lines.append("No swaps were tried, as this model gives no gradients on this engine or in this memory.")
    if choice.breakage > 0:
        lines.append("Some first tokens cost the text after them over 2 nats more than others do. Keep more experts.")
    own = [cost for cost in kept.costs if cost.axis in kept.on_axes]
    if not own:
        lines.append(f"No pass that was scored measures {kept.axis} itself.")
    return lines + [_against_rivals(cost) for cost in own]


def _against_rivals(cost: Cost) -> str:
    parts = []
    for name, gap in cost.over_swaps.items():
        verdict = "more" if gap.ci[0] > 0 else "less" if gap.ci[1] < 0 else "neither clearly more nor less"
        parts.append(f"choosing {NAMES[name]} loses {verdict} (difference {_shown(gap)})")
    return f"On {cost.axis} in {cost.pass_name}, {'; '.join(parts)}."


def show_kept(kept: Kept) -> None:
    say(f"Keeping {kept.keep} of {kept.experts_per_layer} experts a layer for {kept.axis} (exploratory)")
    table(*cost_table(kept))
    for line in (LEGEND, *conclusions(kept)):
        say(line)
