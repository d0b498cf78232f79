"""Keep users' text as text."""

import re
from collections.abc import Mapping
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
