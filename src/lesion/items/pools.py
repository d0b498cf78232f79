"""Read a study's sources, and check what can be checked without a model."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

from lesion.core.errors import LesionError
from lesion.items.parallel import mark_translations, numbering_for
from lesion.metrics import sandbox
from lesion.metrics.cases import Recipe
from lesion.metrics.registry import find_metric, unit_of
from lesion.metrics.tokens import CHARACTERS_PER_TOKEN
from lesion.study.items import Pool, read_pool
from lesion.study.scanning import Numbering, Room
from lesion.study.schema import Study
from lesion.study.section import ATLAS, FEWEST_ITEMS
from lesion.study.source import Source

DEFAULT_ITEMS = {True: 60, False: 120}
"""For the atlas, and for a pass."""
ALL_POOLS_BYTES = 400 * 10**6
LONGEST_TEXT = 2**16
SEEDS_PLANNED_FOR = 4
"""Of a large source, further seeds draw from the rows that were kept for these."""
Pools = dict[tuple[str, str], Pool]


def wanted_items(study: Study, name: str, axis: str) -> int:
    return study.corpora[name].setting("items", axis, DEFAULT_ITEMS[name == ATLAS])


def read_pools(
    study: Study,
    include: Callable[[Source], bool] = lambda _: True,
    commits: Mapping[tuple[str, str], str | None] | None = None,
    to_run: bool = True,
) -> Pools:
    """`commits` pins Hub data sets, by pass and axis. Unless it is `to_run` here, a study needs no sandbox."""
    _check_units(study)
    if to_run and axes_that_run_code(study):
        sandbox.require()
    sources = {
        (name, axis): _pinned(corpus.source(axis), (commits or {}).get((name, axis)))
        for name, corpus in study.corpora.items()
        for axis in study.axes_of(name)
        if include(corpus.source(axis))
    }
    readers: dict[str, list[tuple[str, str]]] = {}  # of each distinct source
    for place, source in sources.items():
        readers.setdefault(source.model_dump_json(), []).append(place)
    pools: Pools = {}
    resolved: dict[tuple[str | None, str | None], str | None] = {}  # so that all axes read a data set at one commit

    def read(places: list[tuple[str, str]], numbering: Numbering) -> None:
        source = sources[places[0]]
        version = (source.hub, source.revision)
        with blaming(*places[0]):
            pool = read_pool(study, _pinned(source, resolved.get(version)), _room(study, places), numbering)
        resolved[version] = pool.commit
        for name, axis in places:
            with blaming(name, axis):
                _check_pool(pool, Recipe.of(study.corpora[name], axis).metric)
            pools[name, axis] = pool

    for places in readers.values():
        read(places, "items")
    for places in readers.values():
        names = {name for name, _ in places}
        numbering = numbering_for(pools[places[0]], [pool for (name, _), pool in pools.items() if name in names])
        if numbering != "items":
            read(places, numbering)
    mark_translations([[pool for (each, _), pool in pools.items() if each == name] for name in study.corpora])
    return {place: pools[place] for place in sources}


def _pinned(source: Source, commit: str | None) -> Source:
    return source.model_copy(update={"revision": commit}) if commit else source


def _room(study: Study, places: list[tuple[str, str]]) -> Room:
    """For the source that these passes and axes read."""
    seeds = [study.seed, *study.seeds][:SEEDS_PLANNED_FOR]
    orders = tuple((seed, is_atlas) for seed in seeds for is_atlas in (True, False))
    recipes = [Recipe.of(study.corpora[name], axis) for name, axis in places]
    shots = max(recipe.shots for recipe in recipes)
    longest_draw = 2 * max(wanted_items(study, *place) for place in places) + shots  # some will be left out
    longest_text = max(LONGEST_TEXT, 1 + CHARACTERS_PER_TOKEN * max(recipe.max_tokens for recipe in recipes))
    is_cut = not shots and all(recipe.metric in ("nll", "problem_nll") for recipe in recipes)
    return Room(
        orders,
        from_the_end=shots > 0,
        fewest_rows=longest_draw * len(orders) * (2 if shots else 1),
        size=min(Room.size, ALL_POOLS_BYTES // sum(len(study.axes_of(name)) for name in study.corpora)),
        longest_text=longest_text if is_cut else None,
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
    places = axes_that_run_code(study)
    if places and (reason := sandbox.unavailable()):
        passes = ", ".join(dict.fromkeys(repr(name) for name, _ in places))
        return [f"This machine cannot run pass {passes}. {reason}"]
    return []


@contextmanager
def blaming(name: str, axis: str) -> Iterator[None]:
    try:
        yield
    except LesionError as error:
        raise LesionError(f"{place_name(name, axis)}: {error}") from error


def place_name(name: str, axis: str) -> str:
    return f"Atlas, axis {axis!r}" if name == ATLAS else f"Pass {name!r}, axis {axis!r}"
