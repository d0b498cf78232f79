"""Generate and score under the baseline and one intervention."""

from collections import Counter
from collections.abc import Sequence
from contextlib import closing

import numpy as np

from lesion.analysis.intervals import Bootstrap
from lesion.core.batching import batches
from lesion.core.conditions import BASELINE, Condition
from lesion.core.errors import LesionError
from lesion.core.experts import Layout
from lesion.core.progress import Progress
from lesion.core.removal import as_flags
from lesion.core.requests import Completion, Prompt
from lesion.engines.checkpoint import Checkpoint
from lesion.engines.choice import Needs, open_engine, require_capable
from lesion.engines.protocol import Advance, Engine, Job, Options
from lesion.items.sampling import FEWEST_GROUPS
from lesion.metrics import sandbox
from lesion.metrics.cases import Case
from lesion.metrics.registry import unit_of
from lesion.metrics.scoring import Result, graded_results, likelihood_results
from lesion.records.trial import GateShare, Generation, Measure, Trial
from lesion.study.items import Pool
from lesion.study.section import FEWEST_ITEMS
from lesion.tools.one_file import read_one
from lesion.tools.trial.cases import Drawn, draw, make_prompts, metrics_for
from lesion.tools.trial.request import Request

RESAMPLES = 2000
SHARE_TEXTS = 8
FAILURES = ("unparsed", "cut_off", "timed_out")


def run_trial(
    checkpoint: Checkpoint, request: Request, engine_name: str, options: Options, progress: Progress
) -> Trial:
    layout = checkpoint.routers.layout
    intervention = request.intervention(layout)
    conditions = [BASELINE, intervention] if intervention else [BASELINE]
    if request.chat and not checkpoint.tokenizer.chat_template:
        raise LesionError(f"{checkpoint.name} has no chat template. Leave out --chat.")
    prompts = make_prompts(request, checkpoint)
    pool = None if request.data is None else _read(request.data, request.column)
    samples, other_metrics = _draw(request, pool, checkpoint) if pool else ([], [])
    cases = [case for sample in samples for case in sample.cases]
    texts = [prompt.tokens for prompt in prompts] + [case.request[0] for case in cases]
    lengths = [len(prompt.tokens) + prompt.max_new_tokens for prompt in prompts] + [case.length for case in cases]
    needs = Needs(
        token_passes=sum(lengths) * len(conditions),
        longest=max(lengths),
        generation=bool(prompts) or any(case.prompt for case in cases),
        injection=request.inject is not None,
    )
    require_capable(engine_name, checkpoint, options, needs)

    # The self-test scores each text, and a prompt may be a single token.
    probes = [text if len(text) > 3 else text * 4 for text in texts]
    with (
        closing(open_engine(engine_name, checkpoint, options, needs, probes)) as engine,
        progress.stage("Trying", needs.token_passes) as advance,
    ):
        written = _generate(engine, prompts, conditions, advance)
        measures = [_measure(each, _results(engine, each.cases, conditions, advance), request.seed) for each in samples]
        share = _gate_share(engine, texts[:SHARE_TEXTS], intervention, layout) if intervention else None
    return Trial(
        model=checkpoint.name,
        dtype=checkpoint.dtype_name,
        operator=intervention.operator if intervention else None,
        strength=request.strength,
        experts=intervention.experts if intervention else {},
        gate_share=share,
        generations=[
            Generation(prompt=text, baseline=own[0].text, intervened=own[1].text if intervention else None)
            for text, own in zip(request.prompts, zip(*written, strict=True), strict=True)
        ],
        measures=measures,
        other_metrics=other_metrics,
        notes=[*([f"{pool.label}: {pool.read_as}"] if pool else []), *engine.setup.notes],
    )


def _read(path: str, column: str | None) -> Pool:
    try:
        return read_one(path, column)
    except LesionError as error:
        if "text = " in str(error):  # the reader says how a study file names the column
            raise LesionError(f"{error} Without a study, pass --column NAME.") from error
        raise


def _draw(request: Request, pool: Pool, checkpoint: Checkpoint) -> tuple[list[Drawn], list[str]]:
    """A sample for each metric, and the metrics left unused. Those that generate are slow, and must be asked for."""
    fitting = metrics_for(pool)
    metrics = list(dict.fromkeys(request.metrics)) or ["nll", *(name for name in fitting if name == "choice")]
    if "code" in metrics:
        sandbox.require()
    return [draw(request, name, pool, checkpoint) for name in metrics], [n for n in fitting if n not in metrics]


def _generate(
    engine: Engine, prompts: Sequence[Prompt], conditions: Sequence[Condition], advance: Advance
) -> list[list[Completion]]:
    """[condition][prompt]."""
    lengths = [len(prompt.tokens) + prompt.max_new_tokens for prompt in prompts]
    written: list[dict[int, Completion]] = [{} for _ in conditions]
    for group in batches(lengths, max(1, engine.setup.decode_tokens // len(conditions)), padded=True):
        for row, completions in zip(written, engine.generate([prompts[at] for at in group], conditions), strict=True):
            row.update(zip(group, completions, strict=True))
        advance(len(conditions) * sum(lengths[at] for at in group))
    return [[row[at] for at in range(len(prompts))] for row in written]


def _results(engine: Engine, cases: list[Case], conditions: list[Condition], advance: Advance) -> list[list[Result]]:
    """[case][condition]."""
    if prompts := [case.prompt for case in cases if case.prompt]:
        return graded_results(cases, _generate(engine, prompts, conditions, advance))
    groups = batches([case.length for case in cases], engine.setup.batch_tokens, not engine.setup.packed)
    jobs = [Job([span for at in group for span in cases[at].spans], conditions) for group in groups]
    results: dict[int, list[Result]] = {}
    for group, token_nll in zip(groups, engine.score(jobs, advance), strict=True):
        results.update(zip(group, likelihood_results([cases[at] for at in group], token_nll), strict=True))
    return [results[at] for at in range(len(cases))]


def _measure(sample: Drawn, results: list[list[Result]], seed: int) -> Measure:
    scores = np.array([[result.score for result in own] for own in results]).T  # [condition, case]
    groups, unit = [case.item.group for case in sample.cases], unit_of(sample.metric)
    failures = {
        name: dict(Counter(failure for result in own for failure in FAILURES if getattr(result, failure)))
        for name, own in zip(("baseline", "intervened"), zip(*results, strict=True), strict=False)
    }
    intervened = change = interval = None
    if len(scores) > 1:
        changes = scores[1:] - scores[0]
        intervened, change = float(scores[1].mean()), float(changes.mean())
        if len(groups) >= FEWEST_ITEMS and len(set(groups)) >= FEWEST_GROUPS:
            [found] = Bootstrap(groups, RESAMPLES, np.random.default_rng(seed)).intervals(changes, unit == "accuracy")
            interval = (found.low, found.high)
    return Measure(
        metric=sample.metric,
        unit=unit,
        items=len(groups),
        groups=len(set(groups)),
        cut=sum(case.cut for case in sample.cases),
        left_out=sample.left_out,
        baseline=float(scores[0].mean()),
        intervened=intervened,
        change=change,
        interval=interval,
        failures={name: counts for name, counts in failures.items() if counts},
    )


def _gate_share(engine: Engine, texts: Sequence[Sequence[int]], intervention: Condition, layout: Layout) -> GateShare:
    members = as_flags(layout, intervention.experts)

    def share(condition: Condition) -> float:
        mass = engine.observe(texts, lambda _: None, condition).mass.sum(0)  # [layer, expert]
        return float(mass[members].sum() / mass[members.any(1)].sum())

    ablated = intervention.operator in ("mask", "zero")
    return GateShare(baseline=share(BASELINE), intervened=0.0 if ablated else share(intervention))
