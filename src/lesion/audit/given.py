"""Families that the study names outright."""

from dataclasses import dataclass
from pathlib import Path

from pydantic import ValidationError

from lesion.core.conditions import Condition
from lesion.core.errors import LesionError, suggest
from lesion.core.experts import ExpertSet, Layout
from lesion.core.family_file import read_family, read_json
from lesion.records.family import Origin
from lesion.study.schema import Study
from lesion.study.section import ATLAS


@dataclass(frozen=True)
class Given:
    families: dict[str, ExpertSet]
    origins: dict[str, Origin]


def read_origin(path: Path) -> Origin:
    document = read_json(path)
    try:
        return Origin(**{key: document[key] for key in Origin.model_fields if key in document})
    except ValidationError as error:
        raise LesionError(f"The history in {path} is damaged. Export the family again.") from error


def given_families(study: Study, layout: Layout) -> Given:
    """From a table, from exported families, or from any JSON file with a `families` key. The rest must be choosable."""
    given = Given({}, {})
    for name, experts in _table(study).items():
        if name not in study.tested:
            raise LesionError(f"A family is given for {name!r}, which is no hypothesis. {suggest(name, study.tested)}")
        try:
            if isinstance(experts, str):
                path = study.locate(experts)
                experts, given.origins[name] = read_family(path, layout), read_origin(path)
            given.families[name] = layout.resolve(experts)
        except LesionError as error:
            raise LesionError(f"In the family given for {name!r}: {error}") from error
        if not given.families[name]:
            raise LesionError(f"The family given for {name!r} is empty. Name its experts.")
        Condition(f"the family given for {name!r}", given.families[name], study.operator).checked(layout)
    study.selector({}).check(layout)
    mapped = set(study.axes_of(ATLAS)) if study.atlas else set()
    for name, axes in study.targets.items():
        rivals = mapped & set(study.domain_of(axes[0])) if study.searches else mapped
        if name not in given.families and not set(axes) < rivals:
            raise LesionError(
                f"[atlas] needs text for hypothesis {name!r}, and for an axis to tell it from. "
                "Add that, or give its family outright."
            )
    return given


def _table(study: Study) -> dict[str, object]:
    given = study.families.given
    if isinstance(given, str):
        document = read_json(study.locate(given))
        published = document.get("families") if isinstance(document, dict) else None
        if not isinstance(published, dict) or not set(published) & set(study.tested):
            raise LesionError(f'{given} should hold {{"families": {{axis: experts}}}} for the axes of this study.')
        return {axis: experts for axis, experts in published.items() if axis in study.tested}
    if not isinstance(given, dict):
        raise LesionError("`families.given` should be a table of axis = experts, or the path of a JSON file.")
    return given
