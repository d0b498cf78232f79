"""Families that the study names outright."""

from typing import Any

from lesion.core.errors import LesionError, suggest
from lesion.core.experts import ExpertSet, Layout
from lesion.core.family_file import read_family, read_json
from lesion.study.schema import Study


def given_families(study: Study, layout: Layout) -> dict[str, ExpertSet]:
    """From a table, from exported families, or from any JSON file with a `families` key."""
    given: Any = study.families.given
    if isinstance(given, str):
        document = read_json(study.locate(given))
        published = document.get("families") if isinstance(document, dict) else None
        if not isinstance(published, dict) or not set(published) & set(study.tested):
            raise LesionError(f'{given} should hold {{"families": {{axis: experts}}}} for the axes of this study.')
        given = {axis: experts for axis, experts in published.items() if axis in study.tested}
    if not isinstance(given, dict):
        raise LesionError("`families.given` should be a table of axis = experts, or the path of a JSON file.")
    families = {}
    for axis, experts in given.items():
        if axis not in study.tested:
            raise LesionError(f"A family is given for {axis!r}, which is no hypothesis. {suggest(axis, study.tested)}")
        try:
            families[axis] = layout.resolve(
                read_family(study.locate(experts), layout) if isinstance(experts, str) else experts
            )
        except LesionError as error:
            raise LesionError(f"In the family given for {axis!r}: {error}") from error
        if not families[axis]:
            raise LesionError(f"The family given for {axis!r} is empty. Name its experts.")
    return families
