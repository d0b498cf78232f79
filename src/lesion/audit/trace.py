"""A random draw that is a gross outlier stays in the null. This finds its costliest layer and expert."""

from lesion.audit.bench import Bench
from lesion.audit.evaluation import Experiment
from lesion.audit.experiment import conduct
from lesion.audit.stored import Cases
from lesion.core.conditions import Condition
from lesion.core.experts import ExpertSet, from_json, in_words
from lesion.store.files import read_document
from lesion.store.folder import RunFolder

TRACE_ITEMS = 8


def trace_outliers(bench: Bench, folder: RunFolder, cases: Cases) -> None:
    registration = folder.registered()
    outliers = sorted(read_document(folder.verdict)["outliers"], key=lambda outlier: outlier["effect"])
    for draw, outlier in {each["draw"]: each for each in outliers}.items():  # each on the axis that it hurt most
        parts: list[ExpertSet] = [
            {layer: members} for layer, members in from_json(registration["null_draws"][draw]).items()
        ]
        for level in ("layer", "expert"):
            axis = outlier["axis"]
            experiment = Experiment("trace", outlier["pass"], [axis], None, TRACE_ITEMS, {"draw": draw, "level": level})
            for part in parts:
                label = in_words(part)
                experiment.add(level, label, Condition(label, part, registration["operator"]), [])
            steps = read_document(conduct(bench, folder, cases, experiment) / "result.json")["steps"]
            effects = [step["effects"][axis]["effect"] for step in steps]
            worst = parts[effects.index(max(effects))]
            parts = [{layer: [expert]} for layer, members in worst.items() for expert in members]
