"""Figures as SVG and PDF, tables as CSV and LaTeX."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from lesion.report.drawing import rendered
from lesion.report.latex import latex
from lesion.store.files import atomic


def export(folder: Path, frames: Mapping[str, pd.DataFrame], figures: Mapping[str, Figure]) -> list[Path]:
    files = {f"{name}.{kind}": rendered(figure, kind) for name, figure in figures.items() for kind in ("svg", "pdf")}
    for name, frame in frames.items():
        # The byte-order mark makes Excel read Arabic and Chinese as such.
        files[f"{name}.csv"] = frame.map(_no_formula).to_csv(index=False, lineterminator="\n").encode("utf-8-sig")
        files[f"{name}.tex"] = latex(frame).encode()
    for name, content in files.items():
        with atomic(folder / name) as stream:
            stream.write(content)
    return [folder / name for name in files]


def _no_formula(value: Any) -> Any:
    return f"'{value}" if isinstance(value, str) and re.match(r"\s*[=+\-@]|[\t\r]", value) else value
