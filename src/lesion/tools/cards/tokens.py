"""The tokens of some texts, end to end: in their contexts, and in groups."""

import unicodedata
from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any

import numpy as np
import pandas as pd

from lesion.core.requests import Floats, Ints
from lesion.metrics.cases import Case
from lesion.metrics.pieces import token_pieces
from lesion.records.cards import Context, TokenGroup
from lesion.tools.cards.measuring import Use

CONTEXTS, COMMONEST = 10, 12
CHARACTERS_BEFORE, CHARACTERS_AFTER = 40, 20
POSITIONS = {"first": 0, "second": 1, "3-8": 2, "9-32": 8, "33-128": 32, "later": 128}
"""Where each begins."""


class Tokens:
    def __init__(self, cases: Sequence[Case], tokenizer: Any, rises: Floats, use: Use | None) -> None:
        texts = [case.spans[0].tokens for case in cases]
        self.cases, self.rises, self.use, self.tokenizer = cases, rises, use, tokenizer
        self.lengths = np.array([len(text) for text in texts])
        self.starts = np.cumsum(self.lengths) - self.lengths
        self.owners = np.repeat(np.arange(len(texts)), self.lengths)
        self.positions = np.arange(len(rises)) - self.starts[self.owners]
        self.ids = np.concatenate(texts)
        self.pieces = [piece for text in texts for piece in token_pieces(tokenizer, text)]

    def effects(self) -> Floats:
        """[text]: the mean rise in NLL."""
        scored = ~np.isnan(self.rises)
        return np.bincount(self.owners[scored], self.rises[scored]) / np.bincount(self.owners[scored])

    def contexts(self, random: np.random.Generator) -> tuple[list[Context], list[Context]]:
        """The heaviest, and a sample of the rest."""
        if not self.use:
            return [], []
        taken = np.flatnonzero(self.use.count)
        heaviest = self._one_a_text(taken[np.lexsort((-self.use.gate[taken], -self.use.weight[taken]))])
        rest = np.setdiff1d(taken, heaviest)
        sample = np.sort(random.choice(rest, min(CONTEXTS, len(rest)), replace=False))
        return self._shown(heaviest), self._shown(sample)

    def most_hurt(self) -> list[Context]:
        hurt = np.flatnonzero(self.rises > 0)
        return self._shown(self._one_a_text(hurt[np.argsort(-self.rises[hurt], kind="stable")]))

    def by_position(self) -> list[TokenGroup]:
        bins = np.searchsorted(list(POSITIONS.values()), self.positions, side="right") - 1
        return self._groups(pd.Categorical.from_codes(bins, list(POSITIONS)))

    def by_kind(self) -> list[TokenGroup]:
        special = {number for number, token in self.tokenizer.added_tokens_decoder.items() if token.special}
        kinds, previous = [], " "
        for token, position, piece in zip(self.ids.tolist(), self.positions.tolist(), self.pieces, strict=True):
            kinds.append("special" if token in special else kind_of(piece, previous[-1:] if position else " "))
            previous = piece
        return sorted(self._groups(pd.Categorical(kinds)), key=lambda group: -(group.weight or 0))

    def commonest(self) -> list[TokenGroup]:
        if not self.use:
            return []
        totals = np.bincount(self.ids, self.use.weight)
        best = [token for token in np.argsort(-totals, kind="stable")[:COMMONEST].tolist() if totals[token]]
        groups = self._groups(pd.Categorical.from_codes(pd.Index(best).get_indexer(self.ids), best))
        return [each.model_copy(update={"name": spelling(self.tokenizer, int(each.name))}) for each in groups]

    def _groups(self, labels: pd.Categorical) -> list[TokenGroup]:
        rate, weight = (self.use.count, self.use.weight) if self.use else (np.nan, np.nan)
        groups = pd.DataFrame({"rate": rate, "weight": weight, "effect": self.rises}).groupby(labels, observed=True)
        sizes = groups.size()
        return [
            TokenGroup(name=str(name), tokens=sizes[name], **{key: _known(value) for key, value in means.items()})
            for name, means in groups.mean().to_dict("index").items()
        ]

    def _one_a_text(self, ranked: Ints) -> Ints:
        _, firsts = np.unique(self.owners[ranked], return_index=True)
        return ranked[np.sort(firsts)[:CONTEXTS]]

    def _shown(self, tokens: Iterable[int]) -> list[Context]:
        return [self._context(int(token)) for token in tokens]

    def _context(self, token: int) -> Context:
        text, position = self.owners[token], self.positions[token]
        pieces = self.pieces[self.starts[text] : self.starts[text] + self.lengths[text]]
        whole = next((at for at in range(position, len(pieces)) if pieces[at]), position)  # ends its character
        before, after = "".join(pieces[:position]), "".join(pieces[whole + 1 :])
        return Context(
            axis=self.cases[text].axis,
            item=self.cases[text].item.id,
            position=position,
            before=f"…{before[-CHARACTERS_BEFORE:]}" if len(before) > CHARACTERS_BEFORE else before,
            token=pieces[whole] or "\ufffd",
            after=f"{after[:CHARACTERS_AFTER]}…" if len(after) > CHARACTERS_AFTER else after,
            weight=self.use.weight[token] if self.use else None,
            effect=_known(self.rises[token]),
        )


@cache
def kind_of(piece: str, preceding: str) -> str:
    """`preceding` is the last character of the token before, or empty if that ended inside a character."""
    if not piece or not preceding:
        return "part of a character"
    if piece.isspace():
        return "whitespace"
    letter = next(filter(_is_letter, piece), None)
    if letter is None:
        return "digits" if any(map(str.isnumeric, piece)) else "punctuation or symbol"
    if unicodedata.east_asian_width(letter) == "W":
        return "CJK characters"
    return "rest of a word" if _is_letter(piece[0]) and _is_letter(preceding) else "start of a word"


def _is_letter(character: str) -> bool:
    return unicodedata.category(character)[0] in "LM"  # vowel signs are marks


def spelling(tokenizer: Any, token: int) -> str:
    """A token out of context, with its leading space. One that is no whole character goes by its name."""
    text = token_pieces(tokenizer, [token, token])[1]
    return text if text and "\ufffd" not in text else f"<part {tokenizer.convert_ids_to_tokens(token)}>"


def _known(value: float) -> float | None:
    return None if np.isnan(value) else float(value)
