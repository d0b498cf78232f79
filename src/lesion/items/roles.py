"""An item is for the atlas or for a test, never both. This file alone keeps them apart."""

import hashlib
import unicodedata
from collections.abc import Iterable, Set
from typing import Any, Literal

from lesion.metrics.cases import Case
from lesion.study.formats import Item
from lesion.study.section import ATLAS

Role = Literal["atlas", "test"]


def role_of(corpus_name: str) -> Role:
    return "atlas" if corpus_name == ATLAS else "test"


def mark(text: str) -> str:
    """A hash that ignores spacing, letter case and how accents are composed."""
    plain = unicodedata.normalize("NFC", " ".join(text.split()).casefold())
    return hashlib.sha256(plain.encode()).hexdigest()[:16]


def marks(item: Item) -> set[str]:
    """Two items share a mark if they share their text, question or passage, or if one translates the other."""
    return {mark(text) for text in (item.question, item.passage, item.text) if text} | set(item.parallel)


class Roles:
    """What the atlas has taken, and what earlier runs have scored."""

    def __init__(self, seen_before: Set[str] = frozenset()) -> None:
        self._seen_before = seen_before
        self._atlas_marks: set[str] = set()
        self._atlas_requests: set[tuple[Any, ...]] = set()

    def assign(self, corpus_name: str, cases: Iterable[Case]) -> None:
        if role_of(corpus_name) == "atlas":
            for case in cases:
                self._atlas_marks |= marks(case.item)
                self._atlas_requests.add(case.request)  # two texts may be cut to the same tokens

    def conflict(self, case: Case) -> Literal["in_atlas", "seen_before"] | None:
        """Why the case cannot have its role, if it cannot."""
        if role_of(case.pass_name) == "atlas":
            return None
        own = marks(case.item)
        if own & self._atlas_marks or case.request in self._atlas_requests:
            return "in_atlas"
        return "seen_before" if own & self._seen_before else None
