"""Whether a study's parts fit each other."""

from collections import Counter
from typing import TYPE_CHECKING

from lesion.core.errors import LesionError, suggest
from lesion.study.section import ATLAS, EVERY, MOST_AXES

if TYPE_CHECKING:
    from lesion.study.schema import Study


def check(study: "Study") -> None:
    axes = [axis for members in study.domains.values() for axis in members]
    if not axes:
        raise LesionError('no axes are named. List them under [domains], such as language = ["en", "ar"].')
    if len(axes) > MOST_AXES:
        raise LesionError(f"{len(axes)} axes are more than the limit of {MOST_AXES}. Split the study.")
    if twice := [axis for axis, count in Counter(axes).items() if count > 1]:
        raise LesionError(f"axis {twice[0]!r} is listed twice under [domains]. Give each axis one domain.")
    if ATLAS in study.passes:
        raise LesionError("a pass cannot be called `atlas`. Rename it.")
    for name in study.corpora:
        _check_corpus(study, name, axes)
    for name, members in study.groups.items():
        _check_group(study, name, members, axes)
    if study.discovers:
        _check_discovery(study)
    else:
        _check_hypotheses(study)
    _check_method(study)
    for control in (study.controls.load_matched, study.controls.shuffled):
        for name in control if isinstance(control, list) else ():
            if name not in study.passes:
                raise LesionError(f"[controls] names no pass {name!r}. {suggest(name, study.passes)}")


def _check_group(study: "Study", name: str, members: list[str], axes: list[str]) -> None:
    if name in axes:
        raise LesionError(f"group {name!r} has the name of an axis. Rename it.")
    for axis in members:
        if axis not in axes:
            raise LesionError(f"group {name!r} has axis {axis!r}, which is in no domain. {suggest(axis, axes)}")
    domain = study.domain_of(members[0])
    if not set(members) < set(domain):
        raise LesionError(
            f"group {name!r} must lie in one domain, and leave an axis of it to compare with. Change it or [domains]."
        )


def _check_discovery(study: "Study") -> None:
    if not study.searches or study.families.given:
        raise LesionError('`hypotheses = "discover"` finds its own families. Leave out `method` and `given`.')
    if study.atlas is None:
        raise LesionError('`hypotheses = "discover"` needs text to search. Add an [atlas].')
    mapped, tested = set(study.axes_of(ATLAS)), set[str]()
    for name in study.passes:
        compared = [mapped.intersection(axes, study.axes_of(name)) for axes in study.domains.values()]
        if max(map(len, compared)) < 2:
            raise LesionError(f"pass {name!r} has no two axes of one domain that the atlas has too. Add one.")
        tested.update(*compared)
    for name, members in study.groups.items():
        if not set(members) < tested.intersection(study.domain_of(members[0])):
            raise LesionError(f"group {name!r}, and another axis of its domain, must be in the atlas and in a pass.")


def _check_method(study: "Study") -> None:
    asked = study.families
    if study.searches and (asked.size or asked.scope != "layer"):
        raise LesionError(
            "a search finds a family of any shape. Leave out `size` and `scope`; `max_experts` limits it."
        )
    if not study.searches and (asked.max_experts or asked.budget):
        raise LesionError('`max_experts` and `budget` are for `method = "search"`. Set that, or use `size`.')


def _check_hypotheses(study: "Study") -> None:
    measured = {name: set(study.axes_of(name)) for name in study.passes}
    anywhere = [axis for name in study.passes for axis in study.axes_of(name)]
    for target, members in study.targets.items():
        if missing := [axis for axis in members if axis not in anywhere]:
            advice = suggest(missing[0], dict.fromkeys([*anywhere, *study.groups]))
            raise LesionError(f"no pass measures hypothesis {missing[0]!r}. {advice}")
        rest = set(study.domain_of(members[0])) - set(members)
        for name, axes in measured.items():
            if axes & set(members) and not axes & rest:
                raise LesionError(
                    f"pass {name!r} has nothing to compare {target!r} with: "
                    "selectivity needs another axis of its domain. Add one."
                )
    tested = {axis for members in study.targets.values() for axis in members}
    for name, axes in measured.items():
        if not axes & tested:
            raise LesionError(
                f"pass {name!r} measures none of the hypotheses. Remove it, or add one of its axes to them."
            )


def _check_corpus(study: "Study", name: str, known: list[str]) -> None:
    corpus, axes = study.corpora[name], study.axes_of(name)
    where = "[atlas]" if name == ATLAS else f"[passes.{name}]"
    for axis in axes:
        if axis not in known and name != ATLAS:
            raise LesionError(f"{where} has axis {axis!r}, which is in no domain. {suggest(axis, known)}")
        if axis not in corpus.data and EVERY not in corpus.data:
            raise LesionError(f"{where} has no data for axis {axis!r}. Add its source, or take it out of `axes`.")
    for key, table in corpus:
        for axis in table if isinstance(table, dict) and key not in ("data", "chat_options") else ():
            if axis != EVERY and axis not in axes:
                raise LesionError(
                    f"{where} sets `{key}` for {axis!r}, which it does not measure. {suggest(axis, axes)}"
                )
    sources = Counter(corpus.source(axis).model_dump_json() for axis in axes)
    if same := [axis for axis in axes if sources[corpus.source(axis).model_dump_json()] > 1]:
        raise LesionError(
            f"{where} reads {same[0]!r} and {same[1]!r} from the same place. Put {{axis}} in the pattern."
        )
    if len(axes) < 2:
        raise LesionError(f"{where} needs at least two axes to compare. Add one.")
