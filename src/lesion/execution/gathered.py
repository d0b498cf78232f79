"""Stored rows as arrays, with proof that none is missing or doubled."""

from math import log

import numpy as np
import pandas as pd

from lesion.analysis.effects import AxisScores
from lesion.core.conditions import BASELINE
from lesion.core.errors import LesionError
from lesion.execution.comparison import Comparison
from lesion.records.registration import Registration
from lesion.records.sample import SampleSummary
from lesion.records.verdict import FailureRates
from lesion.store.scores import Scores

FAILURES = ["unparsed", "cut_off", "timed_out"]


def is_generated(summary: SampleSummary) -> bool:
    return summary.unit == "accuracy" and summary.metric != "choice"


class Gathered:
    def __init__(self, scores: Scores, registration: Registration, plan: str) -> None:
        self.path, self.registration = scores.path, registration
        self.rows: dict[tuple[str, str], pd.DataFrame] = dict(iter(scores.frame(plan=plan).groupby(["pass", "axis"])))
        record = scores.record()
        self.noise = record.setup.token_noise if record else 0.0

    def axes(self, comparison: Comparison) -> dict[str, AxisScores]:
        return {axis: self._axis(comparison, axis) for axis in comparison.axes}

    def _axis(self, comparison: Comparison, axis: str) -> AxisScores:
        name, registration = comparison.pass_name, self.registration
        summary, rows = registration.items[name][axis], self.rows.get((name, axis))
        ids, conditions = list(summary.fingerprints)[: comparison.items], [BASELINE.name, *comparison.conditions]
        where = f"{self.path}, pass {name!r}, axis {axis!r}"
        missing = LesionError(f"{where}: scores are missing. Finish the run with the command that began it.")
        if rows is None:
            raise missing
        # An axis's rows may hold other comparisons' conditions, and later items.
        at_condition, at_item = (
            pd.Index(conditions).get_indexer(rows["condition"]),
            pd.Index(ids).get_indexer(rows["item"]),
        )
        wanted = np.flatnonzero((at_condition >= 0) & (at_item >= 0))
        source = np.full((len(conditions), len(ids)), -1)  # the row that holds each score
        source[at_condition[wanted], at_item[wanted]] = wanted
        if np.count_nonzero(source >= 0) < len(wanted):
            raise LesionError(f"{where}: some scores stand twice. Remove the files that were copied in.")
        values, fold_of = np.where(source >= 0, rows["score"].to_numpy()[source], np.nan), comparison.fold_of
        folds = np.arange(len(ids)) % comparison.folds
        planned = np.stack([folds == fold_of.get(condition, folds) for condition in conditions])
        if np.isnan(values[planned]).any():
            raise missing
        failed = {}
        if is_generated(summary):
            failed = dict(zip(conditions, (source >= 0) & rows[FAILURES].any(axis=1).to_numpy()[source], strict=True))
        about, vocabulary = rows.iloc[source[0]], registration.model.vocabulary
        return AxisScores(
            scores=dict(zip(conditions, np.where(planned, values, np.nan), strict=True)),
            ids=ids,
            groups=about["group"].tolist(),
            tokens=about["tokens"].to_numpy(float),
            size=about["bytes"].to_numpy(float),
            cut=about["cut"].to_numpy(),
            accuracy=summary.unit == "accuracy",
            chance=summary.chance if summary.unit == "accuracy" else vocabulary and log(vocabulary),
            resamples=registration.rules.resamples,
            seed=(registration.study.seed, "bootstrap", name, axis),
            failed=failed,
        )

    def failure_rates(self, pass_name: str, axis: str) -> dict[str, FailureRates] | None:
        """By condition, for generated answers."""
        if not is_generated(self.registration.items[pass_name][axis]):
            return None
        rates = self.rows[pass_name, axis].groupby("condition")[FAILURES].mean()
        return {str(condition): FailureRates(**row) for condition, row in rates.to_dict("index").items()}
