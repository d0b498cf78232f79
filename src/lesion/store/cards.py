"""What a run folder keeps for the explorer: cards, and the routing of a sample of atlas texts."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from pydantic import TypeAdapter

from lesion.core.errors import LesionError
from lesion.core.requests import Floats, Ints
from lesion.core.text import file_name
from lesion.records.cards import Card, SampleText
from lesion.store.arrays import read_arrays, write_arrays
from lesion.store.documents import read_record
from lesion.store.folder import RunFolder

TEXTS = TypeAdapter(list[SampleText])


@dataclass(frozen=True)
class RoutingSample:
    texts: list[SampleText]
    experts: Ints
    """[layer, token, k], text after text."""
    shares: Floats
    """[layer, token, k]: of each token's gate weight."""


def card_path(folder: RunFolder, name: str, is_family: bool) -> Path:
    return folder.path / "cards" / (f"family-{file_name(name)}.json" if is_family else f"expert-{name}.json")


def read_card(path: Path) -> Card | None:
    """None if it is missing, damaged or edited. It can be made again, and no verdict rests on it."""
    try:
        return read_record(path, Card)
    except LesionError:
        return None


def stored_cards(folder: RunFolder) -> list[Card]:
    """Families first, and then experts by layer."""
    cards = filter(None, map(read_card, sorted(folder.path.glob("cards/[!.]*.json"))))
    return sorted(cards, key=lambda card: (not card.is_family, list(card.experts.items())))


def write_sample(folder: RunFolder, sample: RoutingSample) -> None:
    texts = np.frombuffer(TEXTS.dump_json(sample.texts), np.uint8)
    arrays = {"texts": texts, "experts": sample.experts, "shares": sample.shares.astype(np.float16)}
    write_arrays(folder.path / "routing.npz", arrays)


def read_sample(folder: RunFolder) -> RoutingSample | None:
    """None as for a card."""
    try:
        arrays = read_arrays(folder.path / "routing.npz")
    except LesionError:
        return None
    return RoutingSample(TEXTS.validate_json(arrays["texts"].tobytes()), arrays["experts"], arrays["shares"])
