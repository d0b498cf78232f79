"""Results in plain sentences."""

from collections.abc import Iterator, Mapping
from typing import Any

from lesion.core.experts import Layout, in_words, spans
from lesion.families.selector import Selector

Document = Mapping[str, Any]
HEADLINES = {
    "robust": "is a module, and stays one on another corpus or metric",
    "modular": "is a module on the evidence so far",
    "fragile": "looks like a module only under some choices",
    "not_modular": "is not a module",
    "inconclusive": "cannot be judged from this study",
}
METHODS = {
    "contrast": "routing share over the highest share of any other axis",
    "lift": "routing lift, outside the shared core",
    "causal": "ablation effect over the highest effect on any other axis",
    "risk_difference": "risk difference of selection frequency",
    "reap": "mean gate weight times output norm",
}


def reason(result: Document) -> str:
    on, band, off, other = (result[key] for key in ("on_target", "null_band", "worst_off_target", "worst_off_axis"))
    unit = "nats" if result["unit"] == "nats" else "accuracy"
    cost = f"it costs {on:.2f} {unit}"
    against = f"{cost}, against {off:.2f} on {other} and a null band of {band:.2f}"
    items = result["items_to_settle"]
    settle = "; more items are unlikely to settle it"
    if items:
        settle = f"; about {float(f'{items:.2g}'):,.0f} items an axis would settle it"  # it is only an extrapolation
    return {
        "modular": against,
        "boundary": f"{against}, which passes the point rule but not the CI rule{settle}",
        "within_null": f"{cost}, no more than random sets do (band {band:.2f})",
        "entangled": f"{cost}, but also {off:.2f} on {other}",
        "inconclusive": f"{against}, and the intervals leave it open{settle}",
        "uninformative": f"nothing can show ({result['uninformative_because']})",
    }[result["outcome"]]


def headline(axis: str, family: Document) -> str:
    flips = f" It flips with the {' and the '.join(family['flips'])}." if family["flips"] else ""
    return f"The {axis} family {HEADLINES[family['verdict']]}.{flips}"


def cautions(verdict: Document) -> Iterator[str]:
    if verdict["too_small_to_publish"]:
        fewest = min(axis["items"] for axes in verdict["passes"].values() for axis in axes.values())
        yield f"Too small to publish from: an axis has only {fewest} items, and the intervals are calibrated at 80."
    for axis, family in verdict["families"].items():
        if family["critical_members"]:
            yield (
                f"The family given for {axis} holds a critical expert ({in_words(family['critical_members'])}), "
                "which harms every axis."
            )
        if close := [name for name, result in family["passes"].items() if result["within_noise"]]:
            yield f"The outcome of {axis} in {' and '.join(close)} rests on a margin within numerical noise."
    for draw in dict.fromkeys(outlier["draw"] for outlier in verdict["outliers"]):
        yield f"The draw {draw} is a gross outlier. It stays in the null; the report names its costliest expert."
    for axis, passes in verdict["negative_controls"].items():
        if alarms := [name for name, result in passes.items() if result["outcome"] == "modular"]:
            yield f"A negative control came out modular: shuffled labels for {axis}, in {', '.join(alarms)}."


def precision(model: Document) -> str:
    return f"{model['quantization']}, computed in {model['dtype']}" if model["quantization"] else model["dtype"]


def followup_summary(result: Document) -> str:
    family, steps = result["family"], result["steps"]
    if result["kind"] == "dose":
        smallest, full = result["smallest_modular"], result["full_effect_at"]
        level = f" Its effect over random sets is 90% complete at {full}." if full else ""
        return (
            f"{family} is modular from {smallest} experts a layer."
            if smallest
            else f"{family} is modular at no size tried."
        ) + level
    if result["kind"] == "scan":
        where = ", ".join(result["acts_in"])
        return (
            f"{family} beats random sets in layers {where}."
            if where
            else f"{family} beats random sets in no single window."
        )
    if result["kind"] == "inject":
        mass = result.get("mass", {})
        achieved = ", ".join(
            f"on {axis} from {each['baseline']:.0%} to {each['injected']:.0%}" for axis, each in mass.items()
        )
        return f"Injecting {family} moves its share of the gate mass: {achieved}."
    axis = next(iter(steps[0]["effects"]))
    worst = max(steps, key=lambda step: step["effects"][axis]["effect"])
    return (
        f"Of the outlying draw {result['settings']['draw']}, "
        f"{worst['at']} alone cost {worst['effects'][axis]['effect']:.2f} nats on {axis}."
    )


def _pass_in_brief(name: str, axes: Document) -> str:
    metrics = ", ".join(dict.fromkeys(each["metric"] for each in axes.values()))
    sizes = sorted(each["items"] for each in axes.values())
    return f"{name} ({metrics}; {sizes[0]}{f' to {sizes[-1]}' * (sizes[0] < sizes[-1])} items an axis)"


def methods(verdict: Document, registration: Document, versions: Document) -> str:
    study, model, layout = registration["study"], registration["model"], registration["layout"]
    chosen, controls, atlas = study["families"], study["controls"], registration["items"]["atlas"]
    given = [axis for axis, family in verdict["families"].items() if family["given"]]
    size = Selector(size=chosen["size"]).size_in(Layout(**layout))
    scope = "the same in every layer" if chosen["scope"] == "tied" else "chosen in each layer"
    window = f", in layers {spans(chosen['layers'])}" if chosen["layers"] else ""
    operators = {
        "mask": "made unselectable at the router, with the top k taken among the rest",
        "zero": "routed as usual, with their output dropped",
    }
    passes = "; ".join(_pass_in_brief(name, axes) for name, axes in verdict["passes"].items())
    screen = (
        f"Experts that alone added over {controls['critical_nats']:g} nat on every axis were kept out of "
        "chosen families and "
        f"random sets ({in_words(registration['critical']) or 'none was found'})."
    )
    sentences = [
        f"We audited {model['name']} ({model['weights'][:12]}; {precision(model)}; {len(layout['layers'])} MoE layers, "
        f"{layout['active']} of {layout['experts']} experts active) with lesion {versions['lesion']} on "
        f"{model['engine']} "
        f"{versions[model['engine']]}, following Salomone, Gandhi and Asaria (2026).",
        f"Routing was mapped on {sum(each['items'] for each in atlas.values())} texts over {len(atlas)} axes, "
        "none used in a test.",
        f"Each family was the {size} experts with the highest {METHODS[chosen['method']]}, {scope}{window}."
        * (len(given) < len(verdict["families"])),
        f"Families were given outright for {', '.join(given)}." * bool(given),
        screen if controls["critical_screen"] else "No screen for critical experts was run.",
        f"Families, random sets, items and rules were registered before any test (SHA-256 {registration['hash']}).",
        f"Ablated experts were {operators[registration['operator']]}. The passes were {passes}.",
        f"The null band is the mean plus two standard deviations of {controls['random_draws']} size-matched "
        "random sets.",
        f"Intervals are 95%: for NLL, a studentized paired bootstrap of {study['rules']['resamples']:,} "
        "resamples over articles or "
        "passages; for accuracy, Bonett-Price intervals widened for clustering.",
        "A family is modular if the lower bound of its on-target effect exceeds the band, "
        "and no off-target upper bound in its "
        f"domain exceeds {study['rules']['selectivity']:.3g} of that lower bound. The seed was {study['seed']}.",
    ]
    return " ".join(filter(None, sentences))
