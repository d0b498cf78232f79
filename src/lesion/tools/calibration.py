"""The detector's error rates: the whole pipeline on models with a planted answer, and intervals on simulated scores."""

import tempfile
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Any

from scipy.stats import binomtest

from lesion.analysis.intervals import Bootstrap
from lesion.audit.run import run_audit
from lesion.audit.team import Team
from lesion.core.hashing import generator
from lesion.core.progress import Progress
from lesion.engines.protocol import Options
from lesion.items.sampling import read_pools
from lesion.planted import model as planted
from lesion.planted.simulation import SCENARIOS
from lesion.store.files import read_document
from lesion.store.folder import RunFolder
from lesion.study.schema import Rules, Study

STANDARD = planted.Plan()
WEAK = planted.Plan({"alpha": 1.0, "beta": 0.5, "gamma": 0.25}, {})
EMPTY = planted.Plan({}, {})
TRIALS_PER_SEED = 20


def audit_planted(plan: planted.Plan, seed: int, hypotheses: list[str], shuffled: bool = False) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as scratch:
        planted.write(Path(scratch), plan, seed)
        study = Study(
            model="model",
            seed=seed,
            hypotheses=hypotheses,
            domains={"toy": planted.AXES},
            atlas={"data": "atlas/{axis}.jsonl"},
            controls={"load_matched": False, "shuffled": shuffled},
            passes={"short": {"data": "short/{axis}.jsonl"}},
        ).within(Path(scratch))
        folder = RunFolder(Path(scratch, "run"))
        run_audit(study, read_pools(study), folder, None, Options(), Team(), Progress(), lambda: None)
        return read_document(folder.verdict)


def planted_rates(seeds: range, progress: Progress) -> dict[str, dict[str, Any]]:
    """Each row counts one family for each seed, so its trials are independent."""
    found: dict[str, list[bool]] = defaultdict(list)

    def count(label: str, verdict: dict[str, Any], axis: str) -> None:
        found[f"modular: {label}"].append(verdict["families"][axis]["verdict"] in ("modular", "robust"))

    with progress.stage("Planted models", len(seeds)) as advance:
        for seed in seeds:
            standard = audit_planted(STANDARD, seed, ["alpha", "gamma"], shuffled=True)
            count(f"clean module, strength {STANDARD.strengths['alpha']:g}", standard, "alpha")
            weak = audit_planted(WEAK, seed, list(WEAK.strengths))
            for axis, strength in WEAK.strengths.items():
                count(f"clean module, strength {strength:g}", weak, axis)
            count("entangled module", standard, "gamma")
            count("model with no modules", audit_planted(EMPTY, seed, ["alpha"]), "alpha")
            found["modular: family from shuffled labels"].append(
                standard["negative_controls"]["alpha"]["short"]["ci_rule"]
            )
            critical = audit_planted(replace(STANDARD, critical=True), seed, ["alpha", "gamma"])
            found["critical expert found"].append(bool(critical["critical"]))
            same = all(
                family["verdict"] == critical["families"][axis]["verdict"]
                for axis, family in standard["families"].items()
            )
            found["verdicts unchanged by the critical expert"].append(same)
            advance(1)
    return {label: _rate(hits) for label, hits in found.items()}


def coverage(trials: int) -> dict[str, dict[str, Any]]:
    rates = {}
    for name, scenario in SCENARIOS.items():
        random, hits = generator("coverage", name), []
        for trial in range(trials):
            if trial % TRIALS_PER_SEED == 0:
                bootstrap = Bootstrap(scenario.groups, Rules().resamples, random)
            interval = bootstrap.intervals(scenario.draw(random)[None], scenario.accuracy)[0]
            hits.append(interval.low <= scenario.truth <= interval.high)
        rates[f"interval covers the truth: {name}"] = _rate(hits)
    return rates


def calibrate(seeds: range, progress: Progress) -> dict[str, dict[str, Any]]:
    return planted_rates(seeds, progress) | coverage(max(1000, TRIALS_PER_SEED * len(seeds)))


def _rate(hits: list[bool]) -> dict[str, Any]:
    low, high = binomtest(sum(hits), len(hits)).proportion_ci()
    return {"count": sum(hits), "of": len(hits), "rate": sum(hits) / len(hits), "ci": [float(low), float(high)]}
