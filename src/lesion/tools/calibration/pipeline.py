"""The whole pipeline, on tiny models with a planted answer."""

import tempfile
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

from lesion.analysis.rules import CLAIMS
from lesion.audit.conclusion import current_verdict
from lesion.audit.run import run_audit
from lesion.audit.sources import read_sources
from lesion.core.progress import Progress
from lesion.engines.protocol import Options
from lesion.execution.executor import execute
from lesion.planted import model as planted
from lesion.records.answers import Rate
from lesion.records.verdict import Verdict
from lesion.store.folder import RunFolder
from lesion.study.schema import Study
from lesion.tools.calibration import rate
from lesion.tools.calibration.rules import CLAIMED

STANDARD = planted.Plan()
EMPTY = planted.Plan({}, {})


def audit_planted(plan: planted.Plan, seed: int, hypotheses: list[str], shuffled: bool = False) -> Verdict:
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
        execute(
            folder, Options(cache=False), Progress(), lambda executor: run_audit(executor, read_sources(study, folder))
        )
        return current_verdict(folder)


def planted_rates(seeds: range, progress: Progress) -> dict[str, Rate]:
    """Each row counts one family for each seed, so its trials are independent."""
    hits: dict[str, list[bool]] = defaultdict(list)
    with progress.stage("Planted models", len(seeds)) as advance:
        for seed in seeds:
            standard = audit_planted(STANDARD, seed, ["alpha", "gamma"], shuffled=True)
            critical = audit_planted(replace(STANDARD, critical=True), seed, ["alpha", "gamma"])
            families = {
                "clean module": standard.families["alpha"],
                "entangled module": standard.families["gamma"],
                "model with no modules": audit_planted(EMPTY, seed, ["alpha"]).families["alpha"],
            }
            for label, family in families.items():
                hits[f"planted model, claimed: {label}"].append(family.verdict in CLAIMED)
            shuffled = standard.negative_controls["alpha"]["short"]
            hits["planted model, claimed: family from shuffled labels"].append(shuffled.outcome in CLAIMS)
            hits["planted model: critical expert found"].append(bool(critical.critical))
            same = all(each.verdict == critical.families[name].verdict for name, each in standard.families.items())
            hits["planted model: verdicts unchanged by the critical expert"].append(same)
            advance(1)
    return {label: rate(each) for label, each in hits.items()}
