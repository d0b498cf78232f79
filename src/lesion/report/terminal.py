"""Each command's result, for a person at a terminal."""

from collections.abc import Iterable, Mapping, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from lesion.core.experts import in_words, spans
from lesion.core.sizes import show_bytes
from lesion.core.text import printable
from lesion.report import wording

Result = Mapping[str, Any]


def _console(aside: bool = False) -> Console:
    console = Console(stderr=aside, markup=False, highlight=False, emoji=False)
    console.width = console.width if console.is_terminal else 1000  # a log should not get folded cells
    return console


def say(text: str, aside: bool = False) -> None:
    _console(aside).print(printable(text), soft_wrap=True)


def _table(columns: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for column in columns:
        table.add_column(printable(column), overflow="fold")
    for row in rows:
        table.add_row(*(printable(_text(value)) for value in row))
    _console().print(table)


def _text(value: Any) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    return "" if value is None else f"{value:z.2f}" if isinstance(value, float) else str(value)


def _with_interval(value: float, bounds: Sequence[float]) -> str:
    return f"{value:z.2f} [{bounds[0]:z.2f}, {bounds[1]:z.2f}]"


def show_verdict(verdict: Result, folder: Path) -> None:
    _table(
        ["family", "pass", "on-target [95%]", "band", "worst off", "point", "CI", "outcome"],
        (
            [
                *(axis, name, _with_interval(each["on_target"], each["on_target_ci"]), each["null_band"]),
                f"{each['worst_off_target']:z.2f} {each['worst_off_axis']}",
                *(each["point_rule"], each["ci_rule"], each["outcome"]),
            ]
            for axis, family in verdict["families"].items()
            for name, each in family["passes"].items()
        ),
    )
    for axis, family in verdict["families"].items():
        say(f"{family['verdict']:>12}  {wording.headline(axis, family)}")
    say(f"\nOperator: {verdict['operator']}. Critical experts kept out: {in_words(verdict['critical']) or 'none'}.")
    for caution in wording.cautions(verdict):
        say(caution)
    say(f"Report: {folder / 'report.html'}")


def show_init(result: Result) -> None:
    say(f"Wrote {result['study']}, with the passes {', '.join(result['passes'])}.")
    if result["missing"]:
        say(f"Left out for want of data: {', '.join(result['missing'])}.")
    say(f"Next: lesion run {result['study']} --dry-run")


def show_stop(result: Result) -> None:
    if "hash" in result:
        say(f"Registered as {result['hash']}.")
        say(f"A hash proves no date: commit or deposit {Path(result['out'], 'registration.json')} before you go on.")
    say(f"Stopped after {result['until']}. Run the same command without --until to go on.")


def show_estimate(plan: Result) -> None:
    say(f"{plan['model']}: {plan['layers']} MoE layers, {plan['active']} of {plan['experts']} experts active.")
    _table(
        ["", "axes", "items", "conditions", "token passes"],
        (
            [name, row["axes"], row["items"], row["conditions"], f"{row['token_passes']:,}"]
            for name, row in plan["work"].items()
        ),
    )
    say(
        f"Work: {'at most ' * plan['upper_bound']}{plan['token_passes']:,} token passes"
        + f" over {plan['seeds']} seeds" * (plan["seeds"] > 1)
    )
    say(f"Time: roughly {timedelta(seconds=round(plan['seconds']))} on {plan['device']}, loading aside")
    weights = f"{show_bytes(plan['weights_bytes'])} of weights, {'streamed' if plan['streamed'] else 'loaded whole'}"
    say(
        f"Memory: about {show_bytes(plan['memory_bytes'])} of {show_bytes(plan['available_bytes'])} available "
        f"({weights})"
    )
    if plan["memory_bytes"] > plan["available_bytes"] or (plan["streamed"] and plan["generates"]):
        say("It cannot run like this: a streamed model needs room for its largest layer, and cannot generate.")


def show_check(result: Result) -> None:
    say(f"{result['model']}: {result['architecture']}, {wording.precision(result)}")
    say(
        f"Routing: {result['routing']}; {result['active']} of {result['experts']} experts in layers "
        f"{spans(result['layers'])}"
    )
    if result["hash_layers"]:
        say(f"Layers {spans(result['hash_layers'])} route by a hash table, and are left out.")
    _table([f"check (layers {spans(result['layers_checked'])})", "holds"], result["checks"].items())
    for line in (
        f"Scoring: {result['path']}",
        *result["notes"],
        "Masking is exact." if result["exact"] else "Masking is NOT exact.",
    ):
        say(line)


def show_families(found: Result) -> None:
    say(f"Method {found['method']}, scope {found['scope']}, {found['size']} experts a layer.")
    rows = []
    for axis, experts in found["families"].items():
        (layer, members), profile = next(iter(experts.items())), found["profiles"].get(axis, {})
        tied = all(each == members for each in experts.values())
        listing = " ".join(map(str, members)) + ("" if tied else f" (layer {layer}; --json gives all)")
        status = "registered" if axis in found["registered"] else "exploratory"
        rows.append([axis, listing, *(profile.get(key) for key in ("mass", "mean_lift", "favouring")), status])
    _table(["axis", "experts", "mass", "lift", "favouring", ""], rows)
    apart = found["separation"]
    say("By expert number, summed over layers:")
    say(f"Shared core: {found['shared_core']}. Near dead: {found['near_dead']}.")
    say(
        "Mean Jaccard index within " + ", ".join(f"{name} {index:.3f}" for name, index in apart["within"].items()) + "."
    )
    if apart["gap"] is not None:
        say(f"Between {apart['domain']} and the rest {apart['across']:.3f}: a gap of {apart['gap']:.2f}.")
    if not found["screened"]:
        say("This atlas was not screened for critical experts, so a family may hold one.")
    for path in found["exported"]:
        say(f"Wrote {path}")


def show_followups(done: Result) -> None:
    for result in done["experiments"]:
        rows = [
            [
                step["series"],
                step["at"],
                axis,
                _with_interval(each["effect"], each["ci"]),
                each["null_band"],
                step["outcome"],
            ]
            for step in result["steps"]
            for axis, each in step["effects"].items()
            if axis == result["family"] or result["kind"] == "inject"
        ]
        say(
            f"\n{result['kind'].capitalize()} of {result['family']} in {result['pass']}, "
            f"operator {result['operator']} (exploratory)"
        )
        _table(["", "at", "axis", "effect [95%]", "band", "outcome"], rows)
        if samples := result.get("samples"):
            _table(list(samples[0]), (list(sample.values()) for sample in samples))
        say(wording.followup_summary(result))


def show_verification(result: Result) -> None:
    for check, fault in result["faults"].items():
        say(f"FAILED  {check}: {fault}" if fault else f"ok      {check}")


def show_comparison(result: Result) -> None:
    rows = [[key, "", *(_text(value)[:40] for value in values)] for key, values in result["differences"].items()]
    for axis, family in result["families"].items():
        rows += [[axis, "verdict", *family["verdict"]], ["", "overlap with first", *family["overlap_with_first"]]]
        for name, passes in family["passes"].items():
            rows.append(
                [
                    "",
                    name,
                    *(
                        each and f"{each['on_target']:z.2f} / {each['worst_off_target']:z.2f} {each['outcome']}"
                        for each in passes
                    ),
                ]
            )
    _table(["", "", *result["runs"]], rows)
    say(
        "Cells are on-target / worst off-target. "
        + ("The items are the same." if result["same_items"] else "The items differ.")
    )
    for flip in result["flipped"]:
        place = f"{flip['family']} in {flip['pass']}" if flip["pass"] else flip["family"]
        say(f"Flipped: {place}, {flip['what']}: {' -> '.join(map(_text, flip['values']))}")
    if not result["flipped"]:
        say("Nothing flipped.")


def show_rates(rates: Result) -> None:
    _table(
        ["", "count", "rate [95%]"],
        (
            [label, f"{each['count']}/{each['of']}", f"{each['rate']:.1%} [{each['ci'][0]:.1%}, {each['ci'][1]:.1%}]"]
            for label, each in rates.items()
        ),
    )
