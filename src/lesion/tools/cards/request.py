"""Which card is asked for, and whether the folder has it already. Nothing here needs a model."""

import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from lesion.core.conditions import Condition
from lesion.core.errors import LesionError, suggest
from lesion.records.cards import Card
from lesion.store.cards import card_path, read_card
from lesion.store.folder import RunFolder
from lesion.store.tables import read_table
from lesion.study.section import ATLAS


@dataclass(frozen=True)
class CardRequest:
    ablation: Condition
    """Under the card's name."""
    is_family: bool
    items: dict[str, int]
    """The first so many atlas texts of each axis."""
    path: Path

    def stored(self) -> Card | None:
        card = read_card(self.path)
        return card if card and (card.experts, card.items) == (self.ablation.experts, self.items) else None


def card_request(folder: RunFolder, expert: str | None, family: str | None, items: int | None) -> CardRequest:
    if (expert is None) == (family is None):
        raise LesionError("Name either one expert, as LAYER.EXPERT such as 5.4, or a family with --family.")
    if items is not None and items < 1:
        raise LesionError("A card needs at least one atlas text an axis. Raise --items.")
    record = folder.record()
    if family is not None:
        families = folder.registered().families
        if family not in families:
            hint = suggest(family, families) if families else "It registered none: name one expert, such as 5.4."
            raise LesionError(f"The run has no family {family!r}. {hint}")
        name, experts = family, families[family]
    else:
        # A float is refused: 5.10 and 5.1 are one number and two experts.
        found = re.fullmatch(r"([0-9]{1,6})\.([0-9]{1,6})", expert.strip()) if isinstance(expert, str) else None
        if not found:
            raise LesionError(
                f'Cannot read {expert!r} as an expert. Write LAYER.EXPERT as text, such as "5.4", or use --family.'
            )
        layer, number = int(found[1]), int(found[2])
        name, experts = f"{layer}.{number}", record.layout.resolve({layer: [number]})
    folder.require(folder.atlas)
    stored = read_table(folder.require(folder.items), ["pass", "axis"]).to_pylist()
    sizes = Counter(row["axis"] for row in stored if row["pass"] == ATLAS)
    return CardRequest(
        Condition(name, experts, record.study.operator).checked(record.layout),
        family is not None,
        {axis: min(size, items or size) for axis, size in sizes.items()},
        card_path(folder, name, family is not None),
    )
