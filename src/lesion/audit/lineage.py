"""A family carries its history out of a run: how it was chosen, and on which items."""

from collections.abc import Mapping

from lesion.core.experts import ExpertSet
from lesion.families.selector import Selector
from lesion.items.roles import marks, role_of
from lesion.items.stored import load_items
from lesion.records.family import Origin
from lesion.store.folder import RunFolder


def seen_in(folder: RunFolder, tests: bool) -> set[str]:
    """The marks of a run's atlas items. With `tests`, of all that it or its parents scored, under any seed."""
    seen: set[str] = set()
    for each in folder.with_replicates() if tests else [folder]:
        for (name, _), items in load_items(each).items():
            if tests or role_of(name) == "atlas":
                seen.update(*map(marks, items))
    if tests:
        seen.update(*(origin.seen or () for origin in folder.record().inputs.origins.values()))
    return seen


def origins_of(folder: RunFolder, selector: Selector, families: Mapping[str, ExpertSet]) -> dict[str, Origin]:
    """Families that differ from the registered ones are exploratory, and could be picked by any result so far."""
    inputs = folder.record().inputs
    registration = folder.registered() if folder.registration.exists() else None
    atlas, everything = seen_in(folder, tests=False), seen_in(folder, tests=bool(folder.scores.files()))
    origins = {}
    for name, experts in families.items():
        if registration is None or registration.families.get(name) != experts:
            step = f"Chosen by {selector.method} from the atlas of a run, without being registered there."
            origins[name] = Origin(exploratory=True, history=[step], seen=sorted(everything))
            continue
        run = f"the run registered as {registration.hash[:12]}"
        if name in inputs.given:
            before = inputs.origins.get(name, Origin())
            origins[name] = before.model_copy(update={"history": [*before.history, f"Given to {run}."]})
        else:
            step = f"Chosen by {selector.method} on the atlas text of {run}."
            origins[name] = Origin(history=[step], seen=sorted(atlas))
    return origins
