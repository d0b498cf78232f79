"""Draw a study's items: seeded, usable, and never shared between the atlas and a test."""

from collections import Counter
from collections.abc import Mapping, Set
from dataclasses import dataclass, field
from typing import Any

from lesion.core.errors import LesionError
from lesion.core.text import counted
from lesion.items.pools import Pools, blaming, place_name, wanted_items
from lesion.items.roles import Roles, marks
from lesion.metrics.cases import Case, Recipe, make_case
from lesion.metrics.references import check_references
from lesion.metrics.registry import find_metric, unit_of
from lesion.records.sample import SampleSummary
from lesion.study.items import Pool
from lesion.study.schema import Study
from lesion.study.section import ATLAS, FEWEST_ITEMS

FEWEST_GROUPS = 3


@dataclass
class Sample:
    cases: list[Case]
    summary: SampleSummary
    failing_references: list[str] = field(default_factory=list)
    """The ids of the few items whose own answers are graded wrong. A time-out may vary, so they are not registered."""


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
        sample = _draw(study, name, axis, pools[name, axis], roles, tokenizer, context_length)
        if (name, axis) not in (drawn or {}):  # or else they were checked when the run began
            with blaming(name, axis):
                sample.failing_references = check_references(sample.cases)
        roles.assign(name, sample.cases)
        samples[name, axis] = sample
    return samples


def unusable(case: Case, context_length: int | None) -> str | None:
    """Why the case cannot be scored, if it cannot."""
    if any(span.scored < 1 for span in case.spans) or (case.pieces and not "".join(case.pieces)):
        return "too_short"
    longest = max((len(span.tokens) for span in case.spans), default=case.length)
    return "too_long" if context_length and longest > context_length else None


def _available(pool: Pool, drawn: int, left_out: Counter[str]) -> int | None:
    """The items not looked at are taken to be unusable as often as the others were."""
    looked_at = drawn + left_out.total() - pool.empty - pool.repeated
    return None if pool.size is None else round(pool.size * drawn / looked_at)


def _draw(
    study: Study, name: str, axis: str, pool: Pool, roles: Roles, tokenizer: Any, context_length: int | None
) -> Sample:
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
        if reason := roles.conflict(case) or unusable(case, context_length):
            left_out[reason] += 1
        elif cases.setdefault(case.request, case) is not case:
            left_out["repeated"] += 1
    drawn, reasons = list(cases.values()), dict(+left_out)
    if len(drawn) < FEWEST_ITEMS:
        raise LesionError(
            f"{place_name(name, axis)}: {pool.label} leaves {len(drawn)} usable items ({counted(reasons)}), "
            f"and an axis needs at least {FEWEST_ITEMS}. Add items; the atlas and the tests cannot share any."
        )
    groups = len({case.item.group for case in drawn})
    if groups < FEWEST_GROUPS and name != ATLAS:
        raise LesionError(
            f"{place_name(name, axis)}: the items come from {groups} articles or passages, "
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
        available=_available(pool, len(drawn), left_out),
    )
    return Sample(drawn, summary)
