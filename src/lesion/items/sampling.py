"""Draw a study's items: seeded, usable, and never shared between the atlas and a test."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Set
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from lesion.core.errors import LesionError
from lesion.core.text import counted
from lesion.items.parallel import mark_translations, numbering_for
from lesion.items.roles import Roles, marks
from lesion.metrics import sandbox
from lesion.metrics.cases import Case, Recipe, make_case
from lesion.metrics.registry import find_metric, unit_of
from lesion.metrics.tokens import CHARACTERS_PER_TOKEN
from lesion.records.sample import SampleSummary
from lesion.study.items import Pool, read_pool
from lesion.study.scanning import Room
from lesion.study.schema import Study
from lesion.study.section import ATLAS, FEWEST_ITEMS
from lesion.study.source import Source

DEFAULT_ITEMS = {True: 60, False: 120}
"""For the atlas, and for a pass."""
FEWEST_GROUPS = 3
ALL_POOLS_BYTES = 400 * 10**6
LONGEST_TEXT = 2**16
CUT_METRICS = ("nll", "problem_nll", "solution_nll", "choice", "code")
"""They score only the beginning of a plain text, or cannot take one."""
SEEDS_PLANNED_FOR = 4
"""Of a large source, further seeds draw from the rows that were kept for these."""
Pools = dict[tuple[str, str], Pool]


@dataclass
class Sample:
    cases: list[Case]
    summary: SampleSummary


def wanted_items(study: Study, name: str, axis: str) -> int:
    return study.corpora[name].setting("items", axis, DEFAULT_ITEMS[name == ATLAS])


def read_pools(
    study: Study,
    include: Callable[[Source], bool] = lambda _: True,
    commits: Mapping[tuple[str, str], str | None] | None = None,
    to_run: bool = True,
) -> Pools:
    """Everything that can be checked without a model.

    `commits` pins Hub data sets, by pass and axis. Unless it is `to_run` here, a study needs no sandbox.
    """
    _check_units(study)
    if to_run and axes_that_run_code(study):
        sandbox.require()
    sources = {
        (name, axis): _pinned(corpus.source(axis), (commits or {}).get((name, axis)))
        for name, corpus in study.corpora.items()
        for axis in study.axes_of(name)
        if include(corpus.source(axis))
    }
    keys = {place: source.model_dump_json() for place, source in sources.items()}
    room, read = _room(study), dict[str, Pool]()
    resolved: dict[tuple[str | None, str | None], str | None] = {}  # so that all axes read a data set at one commit
    for (name, axis), source in sources.items():
        key, version = keys[name, axis], (source.hub, source.revision)
        with _blaming(name, axis):
            read[key] = read.get(key) or read_pool(study, _pinned(source, resolved.get(version)), room)
            _check_pool(read[key], Recipe.of(study.corpora[name], axis).metric)
        resolved[version] = read[key].commit
    for key, source in {keys[place]: source for place, source in sources.items()}.items():
        corpora = {name for (name, _), each in keys.items() if each == key}
        rivals = [read[each] for (name, _), each in keys.items() if name in corpora]
        if (numbering := numbering_for(read[key], rivals)) != "items":
            read[key] = read_pool(study, _pinned(source, read[key].commit), room, numbering)
    pools = {place: read[key] for place, key in keys.items()}
    mark_translations([[pool for (each, _), pool in pools.items() if each == name] for name in study.corpora])
    return pools


def _pinned(source: Source, commit: str | None) -> Source:
    return source.model_copy(update={"revision": commit}) if commit else source


def _room(study: Study) -> Room:
    places = [(name, axis) for name in study.corpora for axis in study.axes_of(name)]
    seeds = [study.seed, *study.seeds][:SEEDS_PLANNED_FOR]
    orders = tuple((seed, is_atlas) for seed in seeds for is_atlas in (True, False))
    recipes = [Recipe.of(study.corpora[name], axis) for name, axis in places]
    shots = max(recipe.shots for recipe in recipes)
    longest_draw = 2 * max(wanted_items(study, *place) for place in places) + shots  # some will be left out
    longest_text = max(LONGEST_TEXT, 1 + CHARACTERS_PER_TOKEN * max(recipe.max_tokens for recipe in recipes))
    # Few-shot examples are never cut, and neither is what a task or the user's own metric is given.
    needs_whole_texts = shots or any(recipe.metric not in CUT_METRICS for recipe in recipes)
    return Room(
        orders,
        from_the_end=shots > 0,
        fewest_rows=longest_draw * len(orders) * (2 if shots else 1),
        size=min(Room.size, ALL_POOLS_BYTES // len(places)),
        longest_text=None if needs_whole_texts else longest_text,
    )


def _check_pool(pool: Pool, metric: str) -> None:
    needs = find_metric(metric).needs
    if len(pool.items) < FEWEST_ITEMS:
        raise LesionError(
            f"{pool.label} has {len(pool.items)} distinct items. An axis needs at least {FEWEST_ITEMS}. {pool.read_as}"
        )
    if not any(getattr(item, needs) for item in pool.items):
        raise LesionError(
            f"{pool.label} has no {needs}, which metric `{metric}` needs. {pool.read_as} "
            "Name the column in the source, or use another source or metric."
        )


def _check_units(study: Study) -> None:
    for name, corpus in study.passes.items():
        of_axis = {axis: Recipe.of(corpus, axis).metric for axis in study.axes_of(name)}
        for domain, axes in study.domains.items():
            if len({unit_of(of_axis[axis]) for axis in axes if axis in of_axis}) > 1:
                raise LesionError(
                    f"Pass {name!r} mixes nats and accuracy in domain {domain!r}, which cannot be compared. Split it."
                )


def axes_that_run_code(study: Study) -> list[tuple[str, str]]:
    places = [(name, axis) for name in study.passes for axis in study.axes_of(name)]
    return [(name, axis) for name, axis in places if Recipe.of(study.passes[name], axis).metric == "code"]


def cannot_run(study: Study) -> list[str]:
    """What this machine lacks for the study, in sentences."""
    if places := axes_that_run_code(study):
        try:
            sandbox.require()
        except LesionError as error:
            passes = ", ".join(dict.fromkeys(repr(name) for name, _ in places))
            return [f"This machine cannot run pass {passes}. {error}"]
    return []


@contextmanager
def _blaming(name: str, axis: str) -> Iterator[None]:
    try:
        yield
    except LesionError as error:
        raise LesionError(f"{_place(name, axis)}: {error}") from error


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
        sample = _draw(study, name, axis, pools[name, axis], roles, tokenizer, context_length)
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
        available=_available(pool, len(drawn), left_out),
    )
    return Sample(drawn, summary)
