"""Keep users' text as text."""

import re
from collections.abc import Iterable, Mapping
from zlib import crc32


def file_name(name: str) -> str:
    """Safe on every system, and different for different names even where case is ignored."""
    plain = re.sub(r"[^a-z0-9_-]", "_", name.lower())[:60]
    reserved = re.fullmatch(r"con|prn|aux|nul|(com|lpt)\d|-.*", plain)
    return name if plain == name and not reserved else f"{plain.lstrip('-')}-{crc32(name.encode()):08x}"


def counted(counts: Mapping[str, int]) -> str:
    """`{"too_short": 2}` as `2 too short`."""
    return ", ".join(f"{count} {reason.replace('_', ' ')}" for reason, count in counts.items())


def printable(text: str) -> str:
    """Spell out control characters, which a terminal would obey."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]", lambda found: ascii(found[0])[1:-1], text)


def plural(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def listed(words: Iterable[str], last: str = "and") -> str:
    """`a, b and c`."""
    *most, final = words
    return f"{', '.join(most)} {last} {final}" if most else final


def parse_numbers(text: str) -> list[int]:
    """`1,2,5-7`."""
    found: list[int] = []
    for part in text.replace(",", " ").split():
        ends = re.fullmatch(r"(\d{1,6})(?:[-–](\d{1,6}))?", part)
        run = range(int(ends[1]), int(ends[2] or ends[1]) + 1) if ends else None
        if not run:
            raise ValueError(f"write numbers such as 1,2,5-7, and not {text!r}.")
        found += run
    return found
