import math
import re

from lesion.core.errors import LesionError


def parse_bytes(size: str | int) -> int:
    found = re.fullmatch(r"(\d+(?:\.\d+)?)\s*([kmgt])(i?)b?", str(size).strip().lower())
    if isinstance(size, int) and size > 0:
        return size
    if not found or not float(found[1]):
        raise LesionError(f"Cannot read {size!r} as an amount of memory. Write it like 8GB or 512MiB.")
    return int(float(found[1]) * (1024 if found[3] else 1000) ** ("kmgt".index(found[2]) + 1))


def show_bytes(size: float) -> str:
    return f"{size / 1e9:.1f} GB" if size >= 1e9 else f"{size / 1e6:.0f} MB"


def show_shortfall(needed: int, allowed: int) -> tuple[str, str]:
    """The first is rounded up and the second down, so that they differ and the first would be enough."""
    up, down = (10**8 if size >= 1e9 else 10**6 for size in (needed, allowed))
    return show_bytes(math.ceil(needed / up) * up), show_bytes(allowed // down * down)
