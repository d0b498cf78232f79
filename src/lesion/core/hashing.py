import hashlib
import json
from typing import Any

import numpy as np


def digest(value: Any) -> str:
    """SHA-256 of a JSON value, the same before and after a trip through a file."""
    as_read = json.loads(json.dumps(value))  # number keys become text, and sort as text
    return hashlib.sha256(json.dumps(as_read, sort_keys=True, separators=(",", ":")).encode()).hexdigest()


def seed_for(*purpose: Any) -> int:
    return int.from_bytes(hashlib.sha256(json.dumps(purpose).encode()).digest()[:7])


def generator(*purpose: Any) -> np.random.Generator:
    """A random stream for one purpose, so that adding an axis or a pass moves no other draw."""
    return np.random.default_rng(seed_for(*purpose))
