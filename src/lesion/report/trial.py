"""`lesion try`'s result, for a person at a terminal."""

from collections.abc import Iterator

from lesion.core.experts import pairs
from lesion.core.text import counted
from lesion.records.trial import Measure, Trial
from lesion.report.console import say, table

PARTICIPLES = {"mask": "masked", "zero": "zeroed", "inject": "injected", "favour": "favoured"}


def show_trial(trial: Trial) -> None:
    sides = ["baseline", PARTICIPLES[trial.operator]] if trial.operator else ["baseline"]
    if trial.generations:
        rows = [[each.prompt, each.baseline, each.intervened][: 1 + len(sides)] for each in trial.generations]
        table(["prompt", *sides], rows, prose=True)
    if trial.measures:
        columns = ["metric", "unit", "items", *sides, *(["change", "95% interval"] if trial.operator else [])]
        table(columns, (_row(measure)[: len(columns)] for measure in trial.measures))
    for measure in trial.measures:
        for caution in _cautions(measure, dict(zip(("baseline", "intervened"), sides, strict=False))):
            say(f"{measure.metric}: {caution}.")
    for name in trial.other_metrics:
        say(f"For accuracy on this file, pass --metric {name}.")
    if share := trial.gate_share:
        count = len(pairs(trial.experts))
        say(
            f"Share of the gate weight that goes to the {'expert' if count == 1 else f'{count} experts'}, in the "
            f"layers concerned: {share.baseline:.1%} at baseline, {share.intervened:.1%} when {sides[1]}."
        )
    for note in trial.notes:
        say(note)
    say("Exploratory: nothing was registered, and no random experts were tried. To test a claim, run a study.")


def _row(measure: Measure) -> list[object]:
    interval = f"[{measure.interval[0]:z.3f}, {measure.interval[1]:z.3f}]" if measure.interval else "too few items"
    scores = [f"{measure.baseline:.3f}", f"{measure.intervened or 0:.3f}", f"{measure.change or 0:+z.3f}"]
    return [measure.metric, measure.unit, measure.items, *scores, interval]


def _cautions(measure: Measure, sides: dict[str, str]) -> Iterator[str]:
    if measure.left_out:
        yield f"left out {counted(measure.left_out)}"
    if measure.cut:
        yield f"{measure.cut} items were cut to --max-tokens"
    if measure.groups < measure.items:
        yield f"the items come from {measure.groups} articles or passages, which are resampled whole"
    for side, counts in measure.failures.items():
        yield f"of the {sides[side]} answers, {counted(counts)}"
