"""Draw the random sets that go with a study's families."""

from collections.abc import Mapping
from dataclasses import dataclass

from lesion.audit.plan import family_name, shuffled_name
from lesion.core.conditions import Condition
from lesion.core.experts import ExpertSet, size_of
from lesion.families.atlas import Atlas
from lesion.families.nulls import NULLS, SIZE_MATCHED, Null, Template, size_matched
from lesion.families.selector import Selector
from lesion.records.registration import Design, FurtherNull
from lesion.study.schema import Controls, Study

FEWEST_DRAWS, MOST_DRAWS, USUAL_PASSES = 40, 160, 4
FEWEST_TO_SHARE = 4
"""Experts. A draw holds half of a smaller family so often that keeping clear of several would skew the null."""


@dataclass(frozen=True)
class PassSize:
    items: int
    """Of its smallest axis."""
    accuracy: bool


@dataclass(frozen=True)
class Families:
    targets: dict[str, list[str]]
    tested: dict[str, ExpertSet]
    shuffled: dict[str, ExpertSet]


def draws_for(controls: Controls, items: int) -> int:
    """By default, as many as the usual cost allows."""
    return controls.random_draws or min(MOST_DRAWS, max(FEWEST_DRAWS, USUAL_PASSES * (items // controls.items_a_draw)))


def design(study: Study, atlas: Atlas, selector: Selector, families: Families, sizes: Mapping[str, PassSize]) -> Design:
    templates = {
        label(target): Template(atlas, selector, study.seed, target, families.targets[target], experts)
        for label, sets in ((family_name, families.tested), (shuffled_name, families.shuffled))
        for target, experts in sets.items()
    }
    controls = study.controls
    count = draws_for(controls, min(size.items for size in sizes.values()))
    draws, null_of = _size_matched(templates, count)
    for name, experts in ({name: each.experts for name, each in templates.items()} | draws).items():
        Condition(name, experts, study.operator).checked(atlas.layout)
    mapped = [templates[family_name(name)] for name, axes in families.targets.items() if set(axes) <= set(atlas.axes)]
    return Design(
        targets=families.targets,
        families=families.tested,
        shuffled_families=families.shuffled,
        null_draws=draws,
        null_of=null_of,
        null_folds=_folds(SIZE_MATCHED, count, sizes, controls),
        further_nulls={
            null: _further(null, mapped, controls, {name: sizes[name] for name in passes})
            for null, passes in study.further_nulls.items()
        },
    )


def _size_matched(templates: Mapping[str, Template], count: int) -> tuple[dict[str, ExpertSet], dict[str, list[str]]]:
    """The draws by name, and the names of each condition's. Families of one shape share them."""
    alike: dict[object, list[str]] = {}
    for name, each in templates.items():
        shape = (each.tied, *((layer, len(members)) for layer, members in each.experts.items()))
        alike.setdefault(shape if size_of(each.experts) >= FEWEST_TO_SHARE else name, []).append(name)
    draws: dict[str, ExpertSet] = {}
    null_of: dict[str, list[str]] = {}
    for first, *others in alike.values():
        avoid = [templates[name].experts for name in others]
        drawn = {f"random:{len(draws) + draw}": size_matched(templates[first], draw, avoid) for draw in range(count)}
        draws |= drawn
        null_of |= {name: list(drawn) for name in (first, *others)}
    return draws, null_of


def _further(name: str, templates: list[Template], controls: Controls, sizes: Mapping[str, PassSize]) -> FurtherNull:
    null, count = NULLS[name], controls.load_matched_draws
    return FurtherNull(
        draws={
            each.name: {f"{name}:{each.name}:{draw}": null.draw(each, draw) for draw in range(count)}
            for each in templates
        },
        folds=_folds(null, count, sizes, controls),
    )


def _folds(null: Null, draws: int, sizes: Mapping[str, PassSize], controls: Controls) -> dict[str, int]:
    return {name: null.folds(draws, size.items, size.accuracy, controls.items_a_draw) for name, size in sizes.items()}
