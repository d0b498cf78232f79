"""The figures of the registered study. Colours are Okabe and Ito's, and no meaning rests on colour alone."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from lesion.core.requests import Floats
from lesion.families.atlas import top_half_jaccard
from lesion.families.methods import over_the_rest
from lesion.records.verdict import PassResult
from lesion.report import discovery
from lesion.report.drawing import BLUE, GREY, MARKS, ORANGE, errors, heatmap, label_points, panels, short, styled
from lesion.report.followup_figures import followup_figure
from lesion.report.results import Results

MOST_POINTS = 3000


def all_figures(results: Results) -> dict[str, Figure]:
    drawn = [selectivity, damage, nulls] if results.verdict.families else []
    drawn += [atlas_by_layer, separation, lift]
    if "effect" in results.atlas.measures:
        drawn.append(causal_atlas)
    with styled():
        figures = {draw.__name__: draw(results) for draw in drawn}
        if results.verdict.discovery and (curves := discovery.figure(results.verdict.discovery)):
            figures["search"] = curves
        return figures | {
            name: followup_figure(each) for name, each in results.followups.items() if each.kind != "trace"
        }


def _by_pass(
    results: Results, width: float, height: float, **margins: float
) -> tuple[Figure, Iterator[tuple[str, Axes]]]:
    names = [name for name in results.verdict.passes if results.judged(name)]
    figure, plots = panels(names, width, height, **margins)
    return figure, zip(names, plots, strict=True)


def _unit(judged: Mapping[str, PassResult]) -> str:
    return " or ".join(dict.fromkeys("nats" if each.unit == "nats" else "accuracy lost" for each in judged.values()))


def _room_for(labels: Sequence[str]) -> float:
    return 0.35 + 0.075 * min(24, max(map(len, labels)))


def _on_target(results: Sequence[PassResult]) -> tuple[Floats, Floats]:
    return errors([each.on_target for each in results], [each.on_target_ci for each in results])


def selectivity(results: Results) -> Figure:
    figure, plots = _by_pass(results, *(3.7, 2.7) if len(results.verdict.families) <= 12 else (8.0, 5.5))
    ratio = results.verdict.rules.selectivity
    for name, plot in plots:
        judged = results.judged(name)
        for outcome, (marker, colour) in MARKS.items():
            if some := [each for each in judged.values() if each.outcome == outcome]:
                x, x_error = _on_target(some)
                y, y_error = errors(
                    [each.worst_off_target for each in some], [each.worst_off_target_ci for each in some]
                )
                label = outcome.replace("_", " ")
                plot.errorbar(x, y, y_error, x_error, marker, color=colour, linewidth=0.8, label=label)
        reach = 1.15 * max(0.01, *(each.on_target_ci[1] for each in judged.values()))
        plot.fill_between([0, reach], [0, reach * ratio], color=BLUE, alpha=0.08, linewidth=0)
        plot.plot([0, reach], [0, reach * ratio], "--", color=GREY, linewidth=1)
        plot.set(xlabel=f"on-target effect ({_unit(judged)})", ylabel="worst off-target effect")
        plot.legend(loc="upper left")
        label_points(plot, {family: (each.on_target, each.worst_off_target) for family, each in judged.items()})
    return figure


def damage(results: Results) -> Figure:
    passes, families = results.verdict.passes, list(results.verdict.families)
    most = max(map(len, passes.values()))
    room = _room_for([*(axis for axes in passes.values() for axis in axes), *families, "random sets"])
    side = min(7.5, max(3.0, 0.45 * most))
    height = min(side, 0.35 * (len(families) + 3))
    figure, plots = _by_pass(results, side, height, left=room, bottom=room if most > 12 else 0.7)
    for name, plot in plots:
        axes = passes[name]
        rows = {family: [each.effects.get(f"family:{family}") for each in axes.values()] for family in families}
        rows = {family: effects for family, effects in rows.items() if any(effects)}
        values = [[each.effect if each else np.nan for each in effects] for effects in rows.values()]
        random = [np.mean([each.null_mean or 0.0 for each in measured.effects.values()]) for measured in axes.values()]
        # One scale for each unit, or a pass with no effect would look as dark as one with a module.
        units = {each.unit for each in axes.values()}
        alike = [each for of_pass in passes.values() for each in of_pass.values() if each.unit in units]
        top = max([1e-9, *(found.effect for each in alike for found in each.effects.values())])
        heatmap(plot, np.array([*values, random]), [*rows, "random sets"], list(axes), top=top)
        plot.set(xlabel="axis measured")
    return figure


def nulls(results: Results) -> Figure:
    families = results.verdict.families
    figure, plots = _by_pass(results, 3.7, 0.5 + 0.26 * len(families), left=_room_for(list(families)))
    for name, plot in plots:
        judged = results.judged(name)
        rows = np.arange(len(judged))
        for row, each in enumerate(judged.values()):
            plot.plot(each.null_effects, np.full(len(each.null_effects), row - 0.15), ".", color=GREY, markersize=3)
            for null in each.further_nulls.values():
                plot.plot(null.effects, np.full(len(null.effects), row + 0.25), "+", color=ORANGE, markersize=5)
        plot.plot([each.null_band for each in judged.values()], rows, "|", color="black", markersize=14)
        effect, error = _on_target(list(judged.values()))
        plot.errorbar(effect, rows, None, error, "o", color=BLUE)
        plot.set(
            yticks=rows,
            yticklabels=[short(family) for family in judged],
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
    for name, family in results.verdict.families.items():
        result = next((each for each in family.passes.values() if each.unit == "nats"), None)
        if result and family.mean_lift is not None:
            points[0][name] = (family.mean_lift, result.on_target)
            if result.over_null:  # a ratio to no effect means nothing
                points[1][name] = (family.mean_lift, result.worst_off_target / result.on_target)
    plots[1].axhline(results.verdict.rules.selectivity, linestyle="--", color=GREY, linewidth=1)
    for plot, found, label in zip(
        plots, points, ("on-target effect (nats)", "worst off-target / on-target"), strict=True
    ):
        plot.plot([x for x, _ in found.values()], [y for _, y in found.values()], "o", color=BLUE)
        label_points(plot, found)
        plot.set(xlabel="the family's mean lift", ylabel=label)
    return figure


def causal_atlas(results: Results) -> Figure:
    atlas = results.atlas
    figure, plots = panels(["Each expert's effect", "Its effect over any other axis"], 3.7, 2.5)
    ordinary = ~atlas.members(results.registration.critical)
    lifts = atlas.lift(tied=False)[:, ordinary].ravel()
    step = 1 + len(lifts) // MOST_POINTS
    contrasts = np.stack([over_the_rest(atlas.effect, [axis]) for axis in range(len(atlas.axes))])
    for plot, values in zip(plots, (atlas.effect, contrasts), strict=True):
        plot.plot(lifts[::step], values[:, ordinary].ravel()[::step], ".", color=BLUE, markersize=2, rasterized=True)
        plot.set(xlabel="routing lift on the axis", ylabel="nats")
    return figure
