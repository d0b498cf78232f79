"""How often a whole discovery, with its test, makes a claim on tiny models with a planted answer."""

import tempfile
from collections import defaultdict
from pathlib import Path

from lesion.audit.conclusion import current_verdict
from lesion.audit.run import run_audit
from lesion.audit.sources import read_sources
from lesion.core.hashing import generator
from lesion.core.progress import Progress
from lesion.engines.protocol import Options
from lesion.execution.executor import execute
from lesion.planted import model as planted
from lesion.records.answers import Rate
from lesion.store.folder import RunFolder
from lesion.study.schema import Study
from lesion.tools.calibration import rate
from lesion.tools.calibration.pipeline import EMPTY, STANDARD
from lesion.tools.calibration.rules import CLAIMED

CASES = {
    "discovery claims a module: planted modules": (STANDARD, False),
    "discovery claims a module: model with no modules": (EMPTY, False),
    "discovery claims a module: shuffled labels": (STANDARD, True),
}
BUDGET = 100_000


def discovery_rates(seeds: range, progress: Progress) -> dict[str, Rate]:
    """Each row counts one study for each seed, and a claim for any family counts."""
    hits: dict[str, list[bool]] = defaultdict(list)
    with progress.stage("Discovery", len(seeds)) as advance:
        for seed in seeds:
            for label, (plan, shuffled) in CASES.items():
                hits[label].append(claims_a_module(plan, seed, shuffled))
            advance(1)
    return {label: rate(each) for label, each in hits.items()}


def claims_a_module(plan: planted.Plan, seed: int, shuffled: bool) -> bool:
    with tempfile.TemporaryDirectory() as scratch:
        planted.write(Path(scratch), plan, seed)
        for corpus in ("atlas", "short") if shuffled else ():
            _shuffle_labels(Path(scratch, corpus), seed)
        study = Study(
            model="model",
            seed=seed,
            hypotheses="discover",
            domains={"toy": planted.AXES},
            atlas={"data": "atlas/{axis}.jsonl"},
            families={"budget": BUDGET},
            controls={"load_matched": False},
            passes={"short": {"data": "short/{axis}.jsonl"}},
        ).within(Path(scratch))
        folder = RunFolder(Path(scratch, "run"))
        execute(folder, Options(), Progress(), lambda executor: run_audit(executor, read_sources(study, folder)))
        return any(family.verdict in CLAIMED for family in current_verdict(folder).families.values())


def _shuffle_labels(corpus: Path, seed: int) -> None:
    """Deal the texts of all axes out again at random."""
    files = sorted(corpus.iterdir())
    lines = [line for file in files for line in file.read_text().splitlines(keepends=True)]
    order = generator(seed, "shuffled texts", corpus.name).permutation(len(lines))
    for start, file in enumerate(files):
        file.write_text("".join(lines[at] for at in order[start :: len(files)]))
