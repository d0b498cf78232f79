"""Read a study's sources, which needs no model. A run that is begun has its Hub items with it."""

from collections.abc import Mapping, Set
from dataclasses import dataclass, field

import lesion
from lesion.items.pools import Pools, read_pools
from lesion.records.family import Origin
from lesion.records.run import RunRecord
from lesion.store.folder import RunFolder
from lesion.study.schema import Study
from lesion.study.source import Source


@dataclass(frozen=True)
class Request:
    """A study to run, with its sources read."""

    study: Study
    pools: Pools
    origins: Mapping[str, Origin] = field(default_factory=dict)
    """Of families that the study gives as lists."""
    avoid: Set[str] = frozenset()
    """The marks of items not to test."""


def read_sources(study: Study, folder: RunFolder, parent: RunFolder | None = None) -> Request:
    """Hub data sets are read at the commits that the folder, or else its parent, registered."""
    if not folder.run.exists():
        return Request(study, read_pools(study, commits=_commits(parent.record(), study) if parent else None))
    record = folder.record()
    if record.versions["lesion"] != lesion.__version__:
        study = _with_defaults_of(record.study, study)
    before, now = _sources(record.study), _sources(study)
    kept = all(each.items.exists() for each in folder.with_replicates())
    changed = [source for key, source in now.items() if not kept or before.get(key) != source]
    pools = read_pools(study, lambda source: source.path is not None or source in changed, _commits(record, study))
    return Request(study, pools)


def _commits(record: RunRecord, study: Study) -> dict[tuple[str, str], str | None]:
    before = _sources(record.study)
    unchanged = [key for key, source in _sources(study).items() if before.get(key) == source]
    return {(name, axis): record.inputs.items[name][axis].commit for name, axis in unchanged}


def _sources(study: Study) -> dict[tuple[str, str], Source]:
    return {(name, axis): corpus.source(axis) for name, corpus in study.corpora.items() for axis in study.axes_of(name)}


def _with_defaults_of(begun: Study, study: Study) -> Study:
    """Controls and rules that the file leaves out keep the defaults of the release that began the folder."""
    sections = {
        name: getattr(begun, name).model_copy(update=getattr(study, name).model_dump(exclude_unset=True))
        for name in ("controls", "rules")
    }
    return study.model_copy(update=sections)
