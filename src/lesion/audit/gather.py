"""Stored rows as arrays, with proof that none is missing or doubled."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from lesion.analysis.effects import AxisScores
from lesion.core.errors import LesionError
from lesion.store.scores import Scores

FAILURES = ["unparsed", "cut_off", "timed_out"]


class Gathered:
    def __init__(self, scores: Scores, registration: Mapping[str, Any], plan: str) -> None:
        self.path, self.registration = scores.path, registration
        self.rows = dict(iter(scores.frame(plan=plan).groupby(["pass", "axis"])))
        self.noise: float = (scores.engine() or {}).get("token_noise", 0.0)

    def axis(self, pass_name: str, axis: str, conditions: Sequence[str], items: int | None = None) -> AxisScores:
        summary, rows = self.registration["items"][pass_name][axis], self.rows.get((pass_name, axis))
        ids = list(summary["fingerprints"])[:items]
        where = f"{self.path}, pass {pass_name!r}, axis {axis!r}"
        if rows is not None and rows.duplicated(["condition", "item"]).any():
            raise LesionError(f"{where}: some scores stand twice. Remove the files that were copied in.")
        table = None if rows is None else rows.pivot(index="condition", columns="item", values="score")
        values = np.array(np.nan) if table is None else table.reindex(index=conditions, columns=ids).to_numpy()
        if rows is None or np.isnan(values).any():
            raise LesionError(f"{where}: scores are missing. Finish the run with the command that began it.")
        about = rows.drop_duplicates("item").set_index("item").loc[ids]
        return AxisScores(
            scores=dict(zip(conditions, values, strict=True)),
            ids=ids,
            groups=about["group"].tolist(),
            tokens=about["tokens"].to_numpy(float),
            size=about["bytes"].to_numpy(float),
            cut=about["cut"].to_numpy(),
            accuracy=summary["unit"] == "accuracy",
            chance=summary["chance"],
            resamples=self.registration["rules"]["resamples"],
            seed=(self.registration["study"]["seed"], "bootstrap", pass_name, axis),
        )

    def failure_rates(self, pass_name: str, axis: str) -> dict[str, Any]:
        """For each condition, the shares of answers that were unparsed, cut off and timed out."""
        rates = self.rows[pass_name, axis].groupby("condition")[FAILURES].mean()
        return {str(condition): row for condition, row in rates.to_dict("index").items()}
