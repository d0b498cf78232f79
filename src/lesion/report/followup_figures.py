"""Figures of dose, scan and injection."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from lesion.report.drawing import BLUE, GREEN, GREY, ORANGE, errors, panels, short


def followup_figure(result: Mapping[str, Any]) -> Figure:
    title = f"{result['kind'].capitalize()} of {result['family']} in {result['pass']} (exploratory)"
    figure, (plot,) = panels([title], 6.5, 2.6, bottom=0.7)
    (_injection if result["kind"] == "inject" else _curves)(plot, result)
    plot.set(ylabel="effect (nats)" if result["unit"] == "nats" else "accuracy lost")
    plot.legend()
    return figure


def _curves(plot: Any, result: Mapping[str, Any]) -> None:
    own, is_dose = result["family"], result["kind"] == "dose"
    family, core = (
        [step for step in result["steps"] if step["series"] == series] for series in ("family", "shared core")
    )
    places = [step["at"] for step in family] if is_dose else range(len(family))
    on_target = [step["effects"][own] for step in family]
    others = [[each for axis, each in step["effects"].items() if axis != own] for step in family]
    worst = [max(effects, key=lambda each: each["effect"]) for effects in others]
    plot.errorbar(places, *errors(on_target, "effect", "ci"), fmt="o-", color=BLUE, label=f"family, on {short(own)}")
    plot.errorbar(places, *errors(worst, "effect", "ci"), fmt="s:", color=ORANGE, label="family, worst off-target")
    plot.plot(places, [each["null_band"] for each in on_target], "--", color=GREY, label="band of random sets")
    if core:
        shared = errors([step["effects"][own] for step in core], "effect", "ci")
        plot.errorbar(
            [step["at"] for step in core], *shared, fmt="^-.", color=GREEN, label=f"shared core, on {short(own)}"
        )
    plot.set(xlabel="experts ablated in each layer" if is_dose else "layers")
    step = 1 + len(family) // 24
    plot.set_xticks(list(places)[::step], [str(each["at"]) for each in family][::step])


def _injection(plot: Any, result: Mapping[str, Any]) -> None:
    effects = result["steps"][0]["effects"]
    places = np.arange(len(effects))
    plot.errorbar(places, *errors(list(effects.values()), "effect", "ci"), fmt="o", color=BLUE, label="family injected")
    for key, marker, label in (("null_mean", "x", "random sets, mean"), ("null_band", "_", "random sets, band")):
        plot.plot(places + 0.12, [each[key] for each in effects.values()], marker, color=GREY, label=label)
    plot.set_xticks(places, map(short, effects), rotation=90 if len(effects) > 12 else 0)
