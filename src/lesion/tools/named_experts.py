"""A set of experts, as named on the command line."""

import os
import re

from lesion.core.errors import LesionError
from lesion.core.experts import ExpertSet, Layout, from_pairs
from lesion.core.family_file import read_family
from lesion.core.text import parse_numbers


def named_experts(name: str, layout: Layout) -> ExpertSet:
    """A family's file, `5.4,23.21` for single experts, or `3,5-7` for those numbers in every MoE layer."""
    words = name.replace(",", " ").split()
    if os.path.isfile(name) or not re.fullmatch(r"[\d.,\s-]*", name):
        experts = layout.resolve(read_family(name, layout))
    elif (numbers := _numbers(name)) is not None:
        experts = layout.resolve(numbers)
    elif all(re.fullmatch(r"\d{1,6}\.\d{1,6}", word) for word in words):
        pairs = (word.split(".") for word in words)
        experts = layout.resolve(from_pairs((int(layer), int(expert)) for layer, expert in pairs))
    else:
        raise LesionError(
            f"Cannot read {name!r} as experts. Give a family's file, LAYER.EXPERT pairs such as 5.4,23.21, or numbers "
            "for every layer such as 3,5-7."
        )
    if not experts:
        raise LesionError(f"{name!r} names no expert. Give a family's file, or LAYER.EXPERT pairs such as 5.4,23.21.")
    return experts


def _numbers(text: str) -> list[int] | None:
    try:
        return parse_numbers(text)
    except ValueError:
        return None
