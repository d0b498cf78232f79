"""A document cut into items. Paragraphs come first, because they are what translations share."""

import re
from collections.abc import Iterator

from lesion.study.readers.opening import DataFile
from lesion.study.readers.rows import Row

_PROSE = "txt text md markdown rst tex org adoc"
_CODE = "py pyi c h cc cpp hpp cu cs java kt scala go rs js jsx ts tsx rb php pl lua r jl swift hs ml lean sh sql"
SUFFIXES = frozenset(f".{suffix}" for suffix in f"{_PROSE} {_CODE}".split())
SHORTEST_BYTES = 80
"""A heading is too little to score. Bytes, unlike characters, say about as much in every script."""
LONGEST = 1200
"""Characters: about what the default `max_tokens` keeps of English."""
BREAKS = [re.compile(pattern) for pattern in (r"(?:[.!?؟।:;}]\s*?\n|[.!?؟।][\"”’»)]? |[。！？][”」]?)", r"\n", r"\s")]
"""Where a long paragraph is cut, best first: after a sentence, a line or a word."""


def rows(file: DataFile) -> Iterator[Row]:
    label, name = str(file), file.plain_name
    for paragraph, piece, text in _items(file):
        place = f"{paragraph}.{piece}" if piece > 1 else str(paragraph)
        yield Row(label, paragraph, {"id": f"{name}:{place}", "group": name, "text": text})


def _items(file: DataFile) -> Iterator[tuple[int, int, str]]:
    """Each with the number of its last paragraph, and which piece of that it is."""
    text, paragraph, piece = "", 0, 1
    within, line_start = False, True
    for line in file.pieces(LONGEST):
        if line_start and line.isspace():
            if within and (len(text.encode()) >= SHORTEST_BYTES or piece > 1):
                if text.strip():
                    yield paragraph, piece, text.rstrip()
                text = ""
            elif within:
                text += "\n"
            within = False
            continue
        if not within:
            paragraph, piece, within = paragraph + 1, 1, True
        text, line_start = text + line, line.endswith("\n")
        while len(text) > LONGEST + SHORTEST_BYTES:  # so that what remains is long enough
            end = _cut(text)
            yield paragraph, piece, text[:end].rstrip()
            text, piece = text[end:], piece + 1
    if text.strip():
        yield paragraph, piece, text.rstrip()


def _cut(text: str) -> int:
    for pattern in BREAKS:
        if ends := [found.end() for found in pattern.finditer(text, LONGEST // 3, LONGEST)]:
            return ends[-1]
    return LONGEST
