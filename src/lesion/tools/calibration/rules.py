"""The rules on simulated scores: a study of six families in two passes, at the default sizes."""

from collections import defaultdict
from collections.abc import Mapping

import numpy as np

from lesion.analysis.intervals import Bootstrap
from lesion.analysis.judge import Judge
from lesion.analysis.verdicts import verdict
from lesion.audit.design import draws_for
from lesion.core.hashing import generator
from lesion.core.progress import Progress
from lesion.families.nulls import SIZE_MATCHED
from lesion.planted import background
from lesion.planted.background import HYPOTHESES, Effects, Sample
from lesion.planted.simulation import SCENARIOS
from lesion.records.answers import Rate
from lesion.records.verdict import Judgement, VerdictName
from lesion.study.schema import Controls, Rules
from lesion.tools.calibration import rate

ITEMS, PASSES, EXCESS = 120, ("first", "second"), 1.0
RATIOS = (0.1, 0.2, 0.3, 0.4, 0.5)
CLAIMED = ("robust", "modular", "specific")
TRIALS_PER_BOOTSTRAP = 20


class SimulatedStudy:
    """Families scored once, to be judged against any number of nulls. A family is named `kind:axis`."""

    def __init__(self, families: Mapping[str, Mapping[str, Effects]], random: np.random.Generator) -> None:
        """`families` gives their true effects in each pass."""
        self.random, self.names = random, list(families[PASSES[0]])
        self.samples = {(at, axis): Sample(axis, ITEMS, random) for at in PASSES for axis in background.AXES}
        self.scores = {
            (at, axis): dict(zip(self.names, sample.scores(list(families[at].values())), strict=True))
            for (at, axis), sample in self.samples.items()
        }

    def verdicts(self) -> dict[str, VerdictName]:
        """Against random sets that are drawn anew."""
        controls = Controls()
        draws = draws_for(controls, ITEMS)
        sets = {f"random:{draw}": background.random_set(self.random) for draw in range(draws)}
        folds = SIZE_MATCHED.folds(draws, ITEMS, accuracy=False, items_a_draw=controls.items_a_draw)
        passes: dict[str, dict[str, Judgement]] = defaultdict(dict)
        for at in PASSES:
            for domain in background.DOMAINS:
                owners = {name: axis for name in self.names if (axis := name.rpartition(":")[2]) in domain}
                axes = {axis: self.samples[at, axis].measured(self.scores[at, axis], sets, folds) for axis in domain}
                judge = Judge(axes, list(owners), Rules(), len(HYPOTHESES))
                for name, axis in owners.items():
                    passes[name][at] = judge(name, [axis], list(sets))
        return {name: verdict(each, replicated=True) for name, each in passes.items()}


def rule_rates(seeds: range, progress: Progress) -> dict[str, Rate]:
    hits: dict[str, list[bool]] = defaultdict(list)
    kinds = [*(f"excess ratio {ratio}" for ratio in RATIOS), "a random set"]
    with progress.stage("Simulated studies", len(seeds)) as advance:
        for seed in seeds:
            random, families = generator(seed, "hard calibration"), {}
            for axis in HYPOTHESES:
                planted = [background.module(axis, EXCESS, ratio, random) for ratio in RATIOS]
                for kind, effects in zip(kinds, [*planted, background.random_set(random)], strict=True):
                    families[f"{kind}:{axis}"] = effects
            found = SimulatedStudy(dict.fromkeys(PASSES, families), random).verdicts()
            for kind in kinds:
                claims = {axis: found[f"{kind}:{axis}"] in CLAIMED for axis in HYPOTHESES}
                hits[f"specific or better: {kind}, each family"] += claims.values()
                hits[f"specific or better: {kind}, any of a study's six"].append(any(claims.values()))
                for axis, claimed in claims.items() if kind == kinds[0] else ():
                    hits[f"specific or better: {kind}, frailty of {axis}"].append(claimed)
            advance(1)
    return {label: rate(each) for label, each in hits.items()}


def coverage(trials: int) -> dict[str, Rate]:
    rates = {}
    for name, scenario in SCENARIOS.items():
        random, hits = generator("coverage", name), []
        for trial in range(trials):
            if trial % TRIALS_PER_BOOTSTRAP == 0:
                bootstrap = Bootstrap(scenario.groups, Rules().resamples, random)
            interval = bootstrap.intervals(scenario.draw(random)[None], scenario.accuracy)[0]
            hits.append(interval.low <= scenario.truth <= interval.high)
        rates[f"interval covers the truth: {name}"] = rate(hits)
    return rates
