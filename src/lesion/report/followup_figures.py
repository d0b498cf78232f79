"""Figures of dose, scan, injection and keep."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from lesion.core.requests import Floats
from lesion.records.followup import FollowUpResult
from lesion.records.verdict import Effect
from lesion.report.drawing import BLUE, GREEN, GREY, ORANGE, errors, panels, short


def followup_figure(result: FollowUpResult) -> Figure:
    subject = f"{result.kind.capitalize()} of {result.family}"
    draw = _curves if any(step.outcome for step in result.steps) else _by_axis
    if result.kind == "keep":
        subject, draw = f"{result.settings['keep']} experts a layer kept for {result.settings['for']}", _by_choice
    figure, (plot,) = panels([f"{subject} in {result.pass_name} (exploratory)"], 6.5, 2.6, bottom=0.7)
    draw(plot, result)
    plot.set(ylabel="effect (nats)" if result.unit == "nats" else "accuracy lost")
    plot.legend()
    return figure


def _bars(effects: Sequence[Effect]) -> tuple[Floats, Floats]:
    return errors([each.effect for each in effects], [each.ci for each in effects])


def _curves(plot: Axes, result: FollowUpResult) -> None:
    own, by_size = short(result.family or ""), isinstance(result.steps[0].at, int)
    family = [step for step in result.steps if step.outcome]
    core = [step for step in result.steps if not step.outcome]
    places = [int(step.at) for step in family] if by_size else list(range(len(family)))
    on_target = [result.on_target(step) for step in family]
    worst = [step.effects[step.worst_off_axis or ""] for step in family]
    plot.errorbar(places, *_bars(on_target), fmt="o-", color=BLUE, label=f"family, on {own}")
    plot.errorbar(places, *_bars(worst), fmt="s:", color=ORANGE, label="family, worst off-target")
    plot.plot(places, [each.null_band or 0.0 for each in on_target], "--", color=GREY, label="band of random sets")
    if core:
        shared = _bars([result.on_target(step) for step in core])
        plot.errorbar([int(step.at) for step in core], *shared, fmt="^-.", color=GREEN, label=f"shared core, on {own}")
    plot.set(xlabel="experts ablated in each layer" if by_size else "layers")
    every = 1 + len(family) // 24
    plot.set_xticks(places[::every], [str(step.at) for step in family][::every])


def _by_choice(plot: Axes, result: FollowUpResult) -> None:
    axes = list(result.steps[0].effects)
    places, styles = np.arange(len(axes)), {"swaps": ("o", BLUE), "frequency": ("s", ORANGE), "reap": ("^", GREEN)}
    chosen = [step for step in result.steps if step.series in styles]
    for index, step in enumerate(chosen):
        marker, colour = styles[step.series]
        bars = _bars([step.effects[axis] for axis in axes])
        plot.errorbar(places + 0.12 * (index - 1.5), *bars, fmt=marker, color=colour, label=f"by {step.series}")
    for index, step in enumerate(step for step in result.steps if step.series not in styles):
        effects = [step.effects[axis].effect for axis in axes]
        plot.plot(places + 0.18, effects, "x", color=GREY, label=None if index else "at random")
    plot.set_xticks(places, [short(axis) for axis in axes], rotation=90 if len(axes) > 12 else 0)


def _by_axis(plot: Axes, result: FollowUpResult) -> None:
    step = result.steps[0]
    places, effects = np.arange(len(step.effects)), list(step.effects.values())
    plot.errorbar(places, *_bars(effects), fmt="o", color=BLUE, label=f"{step.series} {step.at}")
    for key, marker, label in (("null_mean", "x", "random sets, mean"), ("null_band", "_", "random sets, band")):
        plot.plot(places + 0.12, [getattr(each, key) for each in effects], marker, color=GREY, label=label)
    plot.set_xticks(places, [short(axis) for axis in step.effects], rotation=90 if len(effects) > 12 else 0)
