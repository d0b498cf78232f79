"""Draw a study's items: seeded, usable, and never shared between the atlas and a test."""

from collections import Counter
from collections.abc import Callable, Mapping, Set
from dataclasses import dataclass
from typing import Any

from lesion.core.errors import LesionError
from lesion.core.text import counted
from lesion.items.roles import Roles, marks
from lesion.metrics import sandbox
from lesion.metrics.cases import Case, Recipe, make_case
from lesion.metrics.registry import find_metric, unit_of
from lesion.records.sample import SampleSummary
from lesion.study.items import Pool, read_pool
from lesion.study.schema import Study
from lesion.study.section import ATLAS, FEWEST_ITEMS
from lesion.study.source import Source

DEFAULT_ITEMS = {True: 60, False: 120}
"""For the atlas, and for a pass."""
FEWEST_GROUPS = 3
Pools = dict[tuple[str, str], Pool]


@dataclass
class Sample:
    cases: list[Case]
    summary: SampleSummary


def wanted_items(study: Study, name: str, axis: str) -> int:
    return study.corpora[name].setting("items", axis, DEFAULT_ITEMS[name == ATLAS])


def read_pools(study: Study, include: Callable[[Source], bool] = lambda _: True) -> Pools:
    """Everything that can be checked without a model."""
    _check_metrics(study)
    read: dict[str, Pool] = {}
    pools: Pools = {}
    for name, corpus in study.corpora.items():
        for axis in study.axes_of(name):
            source, recipe = corpus.source(axis), Recipe.of(corpus, axis)
            if not include(source):
                continue
            try:
                key = source.model_dump_json()
                pool = pools[name, axis] = read[key] = read.get(key) or read_pool(study, source)
                needs = find_metric(recipe.metric).needs
                if len(pool.items) < FEWEST_ITEMS:
                    raise LesionError(
                        f"{pool.label} has {len(pool.items)} distinct items. An axis needs at least {FEWEST_ITEMS}."
                    )
                if not any(getattr(item, needs) for item in pool.items):
                    raise LesionError(
                        f"{pool.label} has no {needs}, which metric `{recipe.metric}` needs. "
                        "Use another source or metric."
                    )
            except LesionError as error:
                raise LesionError(f"{_place(name, axis)}: {error}") from error
    return pools


def _check_metrics(study: Study) -> None:
    metrics = set()
    for name, corpus in study.passes.items():
        of_axis = {axis: Recipe.of(corpus, axis).metric for axis in study.axes_of(name)}
        metrics |= set(of_axis.values())
        for domain, axes in study.domains.items():
            if len({unit_of(of_axis[axis]) for axis in axes if axis in of_axis}) > 1:
                raise LesionError(
                    f"Pass {name!r} mixes nats and accuracy in domain {domain!r}, which cannot be compared. Split it."
                )
    if "code" in metrics:
        sandbox.require()


def _place(name: str, axis: str) -> str:
    return f"Atlas, axis {axis!r}" if name == ATLAS else f"Pass {name!r}, axis {axis!r}"


def draw_samples(
    study: Study,
    pools: Pools,
    tokenizer: Any,
    context_length: int | None,
    drawn: Mapping[tuple[str, str], list[Case]] | None = None,
    avoid: Set[str] = frozenset(),
) -> dict[tuple[str, str], Sample]:
    """A sample for each pool. `drawn` stands in for pools that are not given; no test item has a mark in `avoid`."""
    roles = Roles(avoid)
    for (name, axis), cases in (drawn or {}).items():
        if (name, axis) not in pools:
            roles.assign(name, cases)
    samples = {}
    for name, axis in sorted(pools, key=lambda key: key[0] != ATLAS):  # the atlas has first choice
        sample = _draw(study, name, axis, pools[name, axis], roles, tokenizer, context_length or 2**62)
        roles.assign(name, sample.cases)
        samples[name, axis] = sample
    return samples


def _draw(study: Study, name: str, axis: str, pool: Pool, roles: Roles, tokenizer: Any, context_length: int) -> Sample:
    recipe, wanted = Recipe.of(study.corpora[name], axis), wanted_items(study, name, axis)
    needs = find_metric(recipe.metric).needs
    ordered = pool.shuffled(study.seed, name == ATLAS)
    examples = [item for item in reversed(ordered) if getattr(item, needs)][: recipe.shots] if recipe.shots else []
    shown = {mark for item in examples for mark in marks(item)}
    left_out = Counter(empty=pool.empty, repeated=pool.repeated)
    cases: dict[Any, Case] = {}
    for item in ordered:
        if len(cases) == wanted:
            break
        is_example = bool(marks(item) & shown)
        if is_example or not getattr(item, needs):
            left_out["few_shot" if is_example else "empty"] += 1
            continue
        case = make_case(name, axis, recipe, item, examples, tokenizer, study.seed)
        if reason := roles.conflict(case):
            left_out[reason] += 1
        elif any(span.scored < 1 for span in case.spans) or (case.pieces and not "".join(case.pieces)):
            left_out["too_short"] += 1
        elif max((len(span.tokens) for span in case.spans), default=case.length) > context_length:
            left_out["too_long"] += 1
        elif cases.setdefault(case.request, case) is not case:
            left_out["repeated"] += 1
    drawn, reasons = list(cases.values()), dict(+left_out)
    if len(drawn) < FEWEST_ITEMS:
        raise LesionError(
            f"{_place(name, axis)}: {pool.label} leaves {len(drawn)} usable items ({counted(reasons)}), "
            f"and an axis needs at least {FEWEST_ITEMS}. Add items; the atlas and the tests cannot share any."
        )
    groups = len({case.item.group for case in drawn})
    if groups < FEWEST_GROUPS and name != ATLAS:
        raise LesionError(
            f"{_place(name, axis)}: the items come from {groups} articles or passages, "
            "too few for an interval. Add others, "
            "or set `group = false` in the source if its items are independent."
        )
    is_choice = recipe.metric == "choice"
    summary = SampleSummary(
        metric=recipe.metric + " (generated)" * (is_choice and recipe.generate),
        unit=unit_of(recipe.metric),
        chance=sum(1 / len(case.item.options) for case in drawn) / len(drawn) if is_choice else 0.0,
        corpus=pool.corpus,
        asked=wanted,
        items=len(drawn),
        groups=groups,
        tokens=sum(case.length for case in drawn),
        cut=sum(case.cut for case in drawn),
        left_out=reasons,
        fingerprints={case.item.id: case.fingerprint for case in drawn},
        metric_code=find_metric(recipe.metric).code_hash,
        read_as=pool.read_as,
        commit=pool.commit,
    )
    return Sample(drawn, summary)
