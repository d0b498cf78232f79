"""A data frame as LaTeX tables that fit the page, with pdflatex and the booktabs package alone.

Cells are wrapped here, a wide frame is cut into panels of columns, and a long one into parts of rows. Widths are in
digits of Computer Modern.
"""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import zip_longest

import pandas as pd
from anyascii import anyascii

from lesion.core.text import printable
from lesion.report.tables import shown

LINE_WIDTH, GAP = 77, 2
"""A line of the article class in its footnote size, at 10, 11 or 12 points; and the room between two columns."""
CELL_WIDTH, HEADER_WIDTH, KEY_WIDTH = 32, 8, 40
PART_LINES, HEADER_LINES = 32, 6
WIDTHS = {" .,:;!'`|[]ilfj-": 0.7, "()rst": 0.85, "bdhknpquvxy": 1.12, "MWm#%@æœÆŒ": 2.06}
DIGIT_WIDE, OTHER_WIDTH = "0123456789acegoz$/*–", 1.6

ESCAPES = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "–": "{--}"}
ESCAPES |= {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "*": "{*}", "`": "{}`"}
ESCAPES |= {character: f"\\{character}" for character in "&%$#_{}"}
ESCAPES |= {"ß": r"\ss{}", "ø": r"\o{}", "Ø": r"\O{}", "æ": r"\ae{}", "Æ": r"\AE{}", "œ": r"\oe{}", "Œ": r"\OE{}"}
ESCAPES |= {"ł": r"\l{}", "Ł": r"\L{}"}
ACCENTS = dict(
    zip("\u0300\u0301\u0302\u0303\u0304\u0306\u0307\u0308\u030a\u030b\u030c\u0327", "`'^~=u.\"rHvc", strict=True)
)

PREAMBLE = "% Needs \\usepackage{booktabs}. With graphicx, it also shrinks to fit a narrow column."
BEGIN = r"\par\begingroup\footnotesize\setlength{\tabcolsep}{0.47em}\noindent\setbox0=\hbox{%"
END = r"""}\ifdim\wd0>\linewidth\ifdefined\resizebox\setbox0=\hbox{\resizebox{\linewidth}{!}{\box0}}\fi\fi
\box0\par\medskip\endgroup"""


@dataclass(frozen=True)
class Column:
    header: list[str]
    cells: list[list[str]]
    """Each as its lines."""
    numeric: bool
    width: float

    @staticmethod
    def of(name: str, texts: list[str], numeric: bool) -> "Column":
        cells = [_wrapped(text, CELL_WIDTH) for text in texts]
        needed = [*(line for cell in cells for line in cell), *name.split()]
        width = min(CELL_WIDTH, max([HEADER_WIDTH, *map(_width, needed)]))
        header = _wrapped(name, width)
        if len(header) > HEADER_LINES:
            header = _wrapped(name, CELL_WIDTH)
        if len(header) > HEADER_LINES:
            header = [*header[: HEADER_LINES - 1], "..."]
        return Column(header, cells, numeric, GAP + max(_width(line) for cell in [header, *cells] for line in cell))


def latex(frame: pd.DataFrame) -> str:
    names = [str(name).replace("_", " ") for name in frame.columns]
    rows = shown(frame.set_axis(range(len(names)), axis=1))
    spelled = _spellings(text for row in [names, *rows] for text in row)
    columns = [
        Column.of(spelled[name], [spelled[row[index]] for row in rows], kind.kind in "iuf")
        for index, (name, kind) in enumerate(zip(names, frame.dtypes, strict=True))
    ]
    legend = [
        f"% {plain[:80]} stands for {printable(' '.join(text[:80].split()))}"
        for text, plain in spelled.items()
        if plain != _normal(text)
    ]
    tables = [_tabular(panel, part) for panel in _panels(columns) for part in _parts(panel)]
    return "\n".join([PREAMBLE, *legend, *tables, ""])


def _normal(text: str) -> str:
    return printable(" ".join(unicodedata.normalize("NFC", text).split()))


def _spellings(texts: Iterable[str]) -> dict[str, str]:
    """Each text in letters that pdflatex has. Names that differ stay different."""
    normal = {text: _normal(text) for text in texts}
    latin = {
        text: "".join(each if _command(each) else anyascii(each) for each in text).strip() for text in normal.values()
    }
    uses = Counter(text for text, plain in latin.items() if plain == text)
    for text, plain in latin.items():
        if plain != text:
            uses[plain] += 1
            if uses[plain] > 1 or not plain:
                latin[text] = f"{plain} ({uses[plain]})".strip()
    return {text: latin[each] for text, each in normal.items()}


def _command(character: str) -> str | None:
    """How to write it in LaTeX's default fonts, if they have it."""
    if character in ESCAPES or character.isascii():
        return ESCAPES.get(character, character)
    parts = unicodedata.normalize("NFD", character)
    letter, mark = parts[0], parts[1:]
    if letter.isascii() and letter.isalpha() and mark in ACCENTS:
        return f"\\{ACCENTS[mark]}{{{letter}}}"
    return None


def _escaped(text: str) -> str:
    # Two hyphens would be set as one dash.
    return "{}".join("".join(_command(each) or "" for each in part) for part in re.split(r"(?<=-)(?=-)", text))


def _width(text: str) -> float:
    """Never too little."""
    return sum(
        1 if each in DIGIT_WIDE else next((width for kind, width in WIDTHS.items() if each in kind), OTHER_WIDTH)
        for each in text
    )


def _wrapped(text: str, width: float) -> list[str]:
    lines, used = [""], 0.0
    for word in re.findall(r" ?[^ ]+", text):
        for piece in [word] if _width(word.strip()) <= width else word:
            if used + _width(piece) > width + 1e-9:
                lines.append("")
                piece, used = piece.lstrip(), 0
            lines[-1] += piece
            used += _width(piece)
    return [line.strip() for line in lines]


def _panels(columns: list[Column]) -> list[list[Column]]:
    """Each begins with the columns that tell the rows apart."""
    if sum(column.width for column in columns) <= LINE_WIDTH + GAP:
        return [columns] if columns else []
    keys = _keys(columns)
    rest = columns[len(keys) :]
    keys = keys or [Column.of("row", [str(row + 1) for row in range(len(columns[0].cells))], numeric=True)]
    panels = [list(keys)]
    for column in rest:
        if sum(each.width for each in panels[-1]) + column.width > LINE_WIDTH + GAP:
            panels.append(list(keys))
        panels[-1].append(column)
    return panels


def _keys(columns: list[Column]) -> list[Column]:
    """The fewest leading columns in which no two rows agree, if they leave room for others."""
    for count in range(1, len(columns)):
        keys = columns[:count]
        if sum(column.width for column in keys) > KEY_WIDTH:
            break
        rows = list(zip(*(map(tuple, column.cells) for column in keys), strict=True))
        if len(set(rows)) == len(rows):
            return keys
    return []


def _lines(cells: Iterable[list[str]]) -> list[str]:
    return [" & ".join(map(_escaped, line)) + r" \\" for line in zip_longest(*cells, fillvalue="")]


def _parts(panel: list[Column]) -> Iterator[list[str]]:
    """The panel's lines, at most a page at a time. Only a row that is longer than that is divided."""
    part: list[str] = []
    for cells in zip(*(column.cells for column in panel), strict=True):
        lines = _lines(cells)
        if part and len(part) + len(lines) > PART_LINES:
            yield part
            part = []
        while len(lines) > PART_LINES:
            yield lines[:PART_LINES]
            del lines[:PART_LINES]
        part += lines
    yield part


def _tabular(panel: list[Column], lines: list[str]) -> str:
    alignment = "".join("r" if column.numeric else "l" for column in panel)
    height = max(len(column.header) for column in panel)
    header = _lines([""] * (height - len(column.header)) + column.header for column in panel)
    begin = rf"\begin{{tabular}}{{@{{}}{alignment}@{{}}}}"
    return "\n".join([BEGIN, begin, r"\toprule", *header, r"\midrule", *lines, r"\bottomrule", r"\end{tabular}%", END])
