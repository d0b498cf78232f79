"""Lines and tables for a person at a terminal. Users' text is never obeyed."""

from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Table

from lesion.core.text import printable

LOG_WIDTH = 1000
"""A log should not get folded figures."""
PROSE_WIDTH = 120


def _console(aside: bool = False, width: int = LOG_WIDTH) -> Console:
    console = Console(stderr=aside, markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = width
    return console


def say(text: str, aside: bool = False) -> None:
    _console(aside).print(printable(text), soft_wrap=True)


def table(columns: Sequence[str], rows: Iterable[Sequence[object]], prose: bool = False) -> None:
    """Cells of `prose` are wrapped even when the output is redirected."""
    shown = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for column in columns:
        shown.add_column(printable(column), overflow="fold")
    for row in rows:
        shown.add_row(*(printable(as_text(value)) for value in row))
    _console(width=PROSE_WIDTH if prose else LOG_WIDTH).print(shown)


def as_text(value: object) -> str:
    if value is None:
        return ""
    if isinstance(value, bool):
        return "yes" if value else "no"
    return f"{value:z.2f}" if isinstance(value, float) else str(value)


def with_interval(value: float, bounds: Sequence[float]) -> str:
    return f"{value:z.2f} [{bounds[0]:z.2f}, {bounds[1]:z.2f}]"
