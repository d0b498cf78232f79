"""The figures of the registered study. Colours are Okabe and Ito's, and no meaning rests on colour alone."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from lesion.core.experts import from_json
from lesion.families.atlas import top_half_jaccard
from lesion.families.selector import over_the_rest
from lesion.report.drawing import BLUE, GREY, MARKS, ORANGE, errors, heatmap, label_points, panels, short, styled
from lesion.report.followup_figures import followup_figure
from lesion.report.results import Results

MOST_POINTS = 3000


def all_figures(results: Results) -> dict[str, Figure]:
    makers: dict[str, Callable[[], Figure]] = {
        make.__name__: partial(make, results) for make in (selectivity, damage, nulls, atlas_by_layer, separation, lift)
    }
    if "effect" in results.atlas.measures:
        makers["causal_atlas"] = partial(causal_atlas, results)
    makers |= {
        name: partial(followup_figure, each) for name, each in results.followups.items() if each["kind"] != "trace"
    }
    with styled():
        return {name: make() for name, make in makers.items()}


def _by_pass(
    results: Results, width: float, height: float, **margins: float
) -> tuple[Figure, Iterator[tuple[str, Any]]]:
    names = list(results.verdict["passes"])
    figure, plots = panels(names, width, height, **margins)
    return figure, zip(names, plots, strict=True)


def _unit(judged: dict[str, Any]) -> str:
    return " or ".join(dict.fromkeys("nats" if each["unit"] == "nats" else "accuracy lost" for each in judged.values()))


def _room_for(labels: Sequence[str]) -> float:
    return 0.35 + 0.075 * min(24, max(map(len, labels)))


def selectivity(results: Results) -> Figure:
    figure, plots = _by_pass(results, *(3.7, 2.7) if len(results.verdict["families"]) <= 12 else (8.0, 5.5))
    ratio = results.verdict["rules"]["selectivity"]
    for name, plot in plots:
        judged = results.judged(name)
        for outcome, (marker, colour) in MARKS.items():
            if some := [each for each in judged.values() if each["outcome"] == outcome]:
                (x, x_error), (y, y_error) = (
                    errors(some, key, f"{key}_ci") for key in ("on_target", "worst_off_target")
                )
                plot.errorbar(
                    x, y, y_error, x_error, marker, color=colour, linewidth=0.8, label=outcome.replace("_", " ")
                )
        label_points(plot, {axis: (each["on_target"], each["worst_off_target"]) for axis, each in judged.items()})
        reach = 1.15 * max(0.01, *(each["on_target_ci"][1] for each in judged.values()))
        plot.fill_between([0, reach], [0, reach * ratio], color=BLUE, alpha=0.08, linewidth=0)
        plot.plot([0, reach], [0, reach * ratio], "--", color=GREY, linewidth=1)
        plot.set(xlabel=f"on-target effect ({_unit(judged)})", ylabel="worst off-target effect")
        plot.legend(loc="upper left")
    return figure


def damage(results: Results) -> Figure:
    passes = results.verdict["passes"]
    most, room = (
        max(map(len, passes.values())),
        _room_for([axis for axes in passes.values() for axis in axes] + ["random sets"]),
    )
    side = min(7.5, max(3.0, 0.45 * most))
    figure, plots = _by_pass(results, side, min(side, 0.35 * (most + 2)), left=room, bottom=room if most > 12 else 0.7)
    for name, plot in plots:
        axes = passes[name]
        rows = [
            axis
            for axis in results.verdict["families"]
            if any(f"family:{axis}" in each["effects"] for each in axes.values())
        ]
        values = [
            [each["effects"].get(f"family:{row}", {}).get("effect", np.nan) for each in axes.values()] for row in rows
        ]
        values.append([next(iter(each["effects"].values()))["null_mean"] for each in axes.values()])
        heatmap(plot, np.array(values), [*rows, "random sets"], list(axes))
        plot.set(xlabel="axis measured")
    return figure


def nulls(results: Results) -> Figure:
    families = results.verdict["families"]
    figure, plots = _by_pass(results, 3.7, 0.5 + 0.26 * len(families), left=_room_for(list(families)))
    for name, plot in plots:
        judged = results.judged(name)
        rows = np.arange(len(judged))
        load = [
            (x, row + 0.25)
            for row, each in enumerate(judged.values())
            for x in each.get("load_matched", {}).get("effects", [])
        ]
        drawn = [(x, row - 0.15) for row, each in enumerate(judged.values()) for x in each["null_effects"]]
        plot.plot(*zip(*drawn, strict=True), ".", color=GREY, markersize=4)
        if load:
            plot.plot(*zip(*load, strict=True), "+", color=ORANGE, markersize=5)
        plot.plot([each["null_band"] for each in judged.values()], rows, "|", color="black", markersize=14)
        effect, error = errors(list(judged.values()), "on_target", "on_target_ci")
        plot.errorbar(effect, rows, None, error, "o", color=BLUE)
        plot.set(
            yticks=rows,
            yticklabels=[short(axis) for axis in judged],
            ylim=(len(rows) - 0.4, -0.6),
            xlabel=f"effect on its own axis ({_unit(judged)})",
        )
    return figure


def atlas_by_layer(results: Results) -> Figure:
    atlas, share = results.atlas, results.atlas.share(tied=False)
    figure, (plot,) = panels([""], 7.5, 0.4 + 0.2 * len(atlas.axes), left=_room_for(atlas.axes))
    heatmap(
        plot,
        np.abs(share - share.mean(0)).sum(-1) / 2,
        atlas.axes,
        [str(layer) for layer in atlas.layout.layers],
        numbers=False,
    )
    plot.set(xlabel="layer")
    return figure


def separation(results: Results) -> Figure:
    axes = results.atlas.axes
    side = min(7.0, max(2.5, 0.42 * len(axes)))
    figure, (plot,) = panels([""], side, side, left=_room_for(axes), bottom=_room_for(axes))
    heatmap(plot, top_half_jaccard(results.atlas.share(tied=True)[:, 0]), axes, axes)
    return figure


def lift(results: Results) -> Figure:
    figure, plots = panels(["Lift and effect", "Lift and selectivity"], 3.7, 2.5)
    points: list[dict[str, tuple[float, float]]] = [{}, {}]
    for axis, family in results.verdict["families"].items():
        result = next((each for each in family["passes"].values() if each["unit"] == "nats"), None)
        if result and "mean_lift" in family:
            points[0][axis] = (family["mean_lift"], result["on_target"])
            if result["on_target"] > max(0, result["null_band"]):  # a ratio to no effect means nothing
                points[1][axis] = (family["mean_lift"], result["worst_off_target"] / result["on_target"])
    for plot, found, label in zip(
        plots, points, ("on-target effect (nats)", "worst off-target / on-target"), strict=True
    ):
        plot.plot([x for x, _ in found.values()], [y for _, y in found.values()], "o", color=BLUE)
        label_points(plot, found)
        plot.set(xlabel="the family's mean lift", ylabel=label)
    plots[1].axhline(results.verdict["rules"]["selectivity"], linestyle="--", color=GREY, linewidth=1)
    return figure


def causal_atlas(results: Results) -> Figure:
    atlas = results.atlas
    figure, plots = panels(["Each expert's effect", "Its effect over any other axis"], 3.7, 2.5)
    ordinary = ~atlas.members(from_json(results.registration["critical"]))
    lifts = atlas.lift(tied=False)[:, ordinary].ravel()
    step = 1 + len(lifts) // MOST_POINTS
    for plot, values in zip(plots, (atlas.effect, over_the_rest(atlas.effect)), strict=True):
        plot.plot(lifts[::step], values[:, ordinary].ravel()[::step], ".", color=BLUE, markersize=2, rasterized=True)
        plot.set(xlabel="routing lift on the axis", ylabel="nats")
    return figure
