from collections.abc import Iterable
from difflib import get_close_matches
from textwrap import shorten


class LesionError(Exception):
    """Bad input. The message names the cause and the fix."""

    exit_status = 2


class RunError(LesionError):
    """The input was sound, but the work could not be finished or could not be trusted."""

    exit_status = 1


def suggest(word: str, known: Iterable[str]) -> str:
    """A sentence that points from a mistyped name to the right one."""
    names = list(known)
    nearest = get_close_matches(word.lower(), names, n=1)
    return f"Did you mean {nearest[0]!r}?" if nearest else f"Choose from: {', '.join(names)}."


def first_line(error: BaseException) -> str:
    """The gist of a library's error, to quote inside one of ours."""
    lines = str(error).strip().splitlines()
    return shorten(lines[0], 240, placeholder=" …") if lines else type(error).__name__
