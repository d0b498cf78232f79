"""The options of a multiple-choice row, and which of them its answer means."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from string import ascii_lowercase, ascii_uppercase
from typing import Literal

from lesion.core.errors import LesionError
from lesion.study.formats import as_nested, as_text
from lesion.study.readers.rows import Row

PREFIXES = ("", "mc_answer", "option", "option_", "choice", "choice_", "answer", "answer_", "ans_", "opt", "opt_", "op")
LETTER = re.compile(r"\(?([A-Za-z])[.)]?")
NUMBER = re.compile(r"(\d{1,9})(?:\.0+)?")
ENOUGH_TO_SHOW_A_ZERO = 16
"""Of so many answers numbered from 0, some are 0: with four options, in 99% of sources."""
Numbering = Literal[0, 1, "text"]


def option_columns(columns: Collection[str]) -> list[str]:
    """One column that holds a list, or one for each option: `A`, `B`, … or `option_1`, `option_2`, …"""
    for name in ("options", "choices"):
        if name in columns:
            return [name]
    for prefix in PREFIXES:
        for labels in (ascii_lowercase, range(26), range(1, 27)):
            names = [f"{prefix}{label}" for label in labels]
            found = names[: next((index for index, name in enumerate(names) if name not in columns), len(names))]
            if len(found) > 1:
                return found
    return []


@dataclass(frozen=True)
class Choice:
    options: list[str]
    answer: str
    labels: list[str]
    """Where the row labels its own options, as ARC does."""

    @staticmethod
    def of(row: Row, columns: list[str], answer_column: str) -> "Choice":
        labels = []
        if len(columns) > 1:
            options = [as_text(row.fields.get(name), name) for name in columns]
            while options and not options[-1].strip():  # some questions have fewer
                options.pop()
        else:
            given = as_nested(row.fields.get(columns[0]), columns[0])
            if isinstance(given, dict) and "text" in given:
                labels, given = given.get("label", []), given["text"]
            elif isinstance(given, dict):
                labels, given = list(given), given.values()
            options = [str(each["text"] if isinstance(each, dict) else each) for each in given]
        if not 2 <= len(options) <= len(ascii_uppercase):
            raise ValueError(f"it has {len(options)} options, and there may be 2 to 26")
        answer = as_text(row.fields.get(answer_column), answer_column).strip()
        return Choice(options, answer, [str(label) for label in labels])

    @property
    def number(self) -> int | None:
        found = NUMBER.fullmatch(self.answer)
        return int(found[1]) if found and self.answer not in self.labels else None

    @property
    def by_text(self) -> int | None:
        texts = [option.strip() for option in self.options]
        return texts.index(self.answer) if self.answer in texts else None

    def by_label(self, first: int) -> int | None:
        index = None
        if self.answer in self.labels:
            index = self.labels.index(self.answer)
        elif letter := LETTER.fullmatch(self.answer):
            index = ascii_uppercase.index(letter[1].upper())
        elif self.number is not None:
            index = self.number - first
        return index if index in range(len(self.options)) else None

    def right(self, numbering: Numbering) -> int:
        index = self.by_text if numbering == "text" else self.by_label(numbering)
        if index is None and self.number is None:
            index = self.by_text
        if index is None:
            counted = f", numbered from {numbering}" if self.number is not None else ""
            raise ValueError(f"the answer {self.answer[:40]!r} is not one of its {len(self.options)} options{counted}")
        return index


def find_numbering(label: str, choices: list[Choice], columns: list[str], stated: Literal[0, 1] | None) -> Numbering:
    """Decided for a whole source, since no one row can show it."""
    if stated is not None:
        return stated
    first: Literal[0, 1] = 1 if len(columns) > 1 and columns[0].endswith("1") else 0
    fix = "Set `answers_from = 1` in the source if 1 means the first option, or `answers_from = 0` if 0 does."
    if all(choice.by_text is not None for choice in choices):
        as_labels = [choice.by_label(first) for choice in choices]
        if None in as_labels or as_labels == [choice.by_text for choice in choices]:
            return "text"
        if any(choice.number is not None for choice in choices):
            raise LesionError(
                f"{label}: its answers may be the options' text, or their numbers. {fix} Or give letters."
            )
    numbered = [choice for choice in choices if choice.number is not None]
    numbers = {choice.number for choice in numbered}
    if first == 1 and 0 in numbers:
        raise LesionError(f"{label}: its answers seem to be numbered from 0, and its options from 1. {fix}")
    if first == 0 and 0 not in numbers:
        past_the_end = any(choice.number == len(choice.options) for choice in numbered)
        lettered = len(columns) > 1 and not columns[0].endswith("0")  # no custom says where their numbers start
        if past_the_end or (lettered and numbers) or (len(numbered) >= ENOUGH_TO_SHOW_A_ZERO and len(numbers) > 1):
            raise LesionError(f"{label}: its answers seem to be numbered from 1, since none is 0. {fix}")
    return first
