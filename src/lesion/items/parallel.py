"""Parallel corpora: keeping their rows in line, and knowing which items translate each other."""

from collections.abc import Iterable

import numpy as np

from lesion.items.roles import mark
from lesion.study.items import Pool
from lesion.study.scanning import Numbering

LENGTH_CORRELATION = 0.6
STANDARD_ERRORS = 4


def numbering_for(pool: Pool, rivals: Iterable[Pool]) -> Numbering:
    """Without ids, only the other axes' files can show whether a blank row is a missing translation or just spacing."""
    own = pool.counts
    others = [rival for rival in rivals if rival is not pool and not rival.has_ids and not pool.has_ids]
    for other in (rival.counts for rival in others):
        could_end_together = own.last_item <= other.rows and other.last_item <= own.rows
        equally_long = own.last_item == other.last_item or (own.items != other.items and could_end_together)
        if equally_long and own.gaps and own.gaps != other.gaps:
            return "rows"
    for rival in others:
        other = rival.counts
        same_without_repeats = own.items - own.repeated == other.items - other.repeated
        if pool.is_whole and rival.is_whole and own.repeated and own.items != other.items and same_without_repeats:
            return "distinct"
    return "items"


def mark_translations(corpora: list[list[Pool]]) -> None:
    """Give each item the marks of its translations. `corpora` holds the pools of the atlas and of each pass."""
    pools = {id(pool): pool for corpus in corpora for pool in corpus}
    lengths = {key: {item.id: len(item.text) for item in pool.items} for key, pool in pools.items()}
    homes = {key: {index for index, each in enumerate(corpora) if key in map(id, each)} for key in pools}

    def are_parallel(one: int, other: int) -> bool:
        shared = sorted(lengths[one].keys() & lengths[other].keys())
        fewer, more = sorted((len(lengths[one]), len(lengths[other])))
        keyed_alike = pools[one].has_ids and pools[other].has_ids and len(shared) >= 0.9 * more
        if keyed_alike and homes[one] & homes[other]:
            return True
        return 2 * len(shared) >= fewer and _correlated(*([lengths[key][i] for i in shared] for key in (one, other)))

    families: list[list[int]] = []
    for key in pools:
        family = next((each for each in families if are_parallel(each[0], key)), None)
        if family:
            family.append(key)
        else:
            families.append([key])
    for family in families:
        if len(family) > 1:
            _share_marks([pools[key] for key in family])


def _correlated(one: list[int], other: list[int]) -> bool:
    """A long passage is long in every language; ids alone prove nothing, since any two files number their rows."""
    if len(set(one)) < 2 or len(set(other)) < 2:
        return False
    correlation = float(np.corrcoef(_ranks(one), _ranks(other))[0, 1])
    return correlation > max(LENGTH_CORRELATION, STANDARD_ERRORS / len(one) ** 0.5)


def _ranks(values: list[int]) -> np.ndarray:
    """Ties share a rank."""
    return np.searchsorted(np.sort(values), values)


def _share_marks(pools: list[Pool]) -> None:
    shared: dict[str, list[str]] = {}
    for item in (item for pool in pools for item in pool.items):
        of_all = shared.setdefault(item.id, [])
        of_all += [each for each in (*item.parallel, mark(item.passage or item.question)) if each not in of_all]
        item.parallel = of_all
