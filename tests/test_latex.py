"""Exported tables, set by a real pdflatex."""

import re
import shutil
import string
import subprocess

import numpy as np
import pandas as pd
import pytest

from lesion.report.latex import latex

NAMES = ["العربية", "中文", "忠文", "한국어", "русский", "Français", "Tiếng Việt", "ą þ «😀»", "\u200d", "a\x07\n\nb"]
NAMES += [r"\input{x} $a_b$ & 50% ~^#", "[1]", "*", "--", "?`"]
FRAMES = {
    "scripts": pd.DataFrame({"axis": NAMES, "效果": np.linspace(-1, 1, len(NAMES))}),
    "wide": pd.DataFrame(np.random.default_rng(0).normal(0, 50, (3, 70))).add_prefix("worst_off_target_"),
    "long": pd.DataFrame({"axis": ["en", "zh"] * 150, "item": range(300), "note": ["a few words " * 5, None] * 150}),
    "huge cells": pd.DataFrame({"W" * 900: ["M" * 3000, "word " * 900], "b": [1e300, np.nan], "c": ["中" * 200, ""]}),
    "no rows": pd.DataFrame({"a": [], "b": []}),
    "nothing": pd.DataFrame(),
}
# A line full of each character, so that a width that is guessed too small shows.
for character in string.printable.strip() + "æœÆŒßłØéÜ–":
    FRAMES[f"width of {character}"] = pd.DataFrame([[character * 40] * 2 + [character * 2] * 8], columns=[""] * 10)


def typeset(folder, sources, options="10pt", packages="booktabs"):
    if not shutil.which("pdflatex"):
        pytest.skip("pdflatex is not installed")
    body = "\n".join(sources)
    document = rf"\documentclass[{options}]{{article}}\usepackage{{{packages}}}\raggedbottom\begin{{document}}"
    (folder / "paper.tex").write_text(f"{document}\n{body}\n\\end{{document}}\n", encoding="utf-8")
    command = ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", "-no-shell-escape", "paper.tex"]
    result = subprocess.run(command, cwd=folder, capture_output=True, check=False)
    log = (folder / "paper.log").read_text(errors="replace")
    assert result.returncode == 0, log[-1500:]
    assert re.findall(r"Overfull.*|Missing character.*|Float too large.*", log) == []


@pytest.mark.parametrize(
    ("options", "packages"), [("10pt", "booktabs"), ("12pt", "booktabs"), ("twocolumn", "booktabs,graphicx")]
)
def test_any_frame_compiles_and_fits(options, packages, tmp_path):
    typeset(tmp_path, map(latex, FRAMES.values()), options, packages)


def test_a_runs_tables_fit_also_in_a_float(finished, tmp_path):
    sources = {path.stem: path.read_text() for path in finished.export(tmp_path) if path.suffix == ".tex"}
    floating = rf"\begin{{table}}\centering {sources['verdicts']}\caption{{Verdicts}}\end{{table}}"
    typeset(tmp_path, [*sources.values(), floating])


def test_no_value_is_lost_and_each_panel_names_its_rows():
    frame = FRAMES["wide"].copy()
    frame.insert(0, "axis", ["en", "zh", "ar"])
    source = latex(frame)
    rows = re.findall(r"^zh & (.*) \\\\$", source, re.MULTILINE)
    assert len(rows) == source.count(r"\toprule") > 5
    found = [float(cell) for row in rows for cell in row.split(" & ")]
    np.testing.assert_allclose(found, FRAMES["wide"].iloc[1], rtol=5e-3, atol=1e-3)


def test_other_scripts_are_spelled_in_latin_letters_and_stay_apart():
    source = latex(FRAMES["scripts"])
    assert "\nZhongWen &" in source and "\nZhongWen (2) &" in source and "% ZhongWen (2) stands for 忠文" in source
    assert r"Fran\c{c}ais" in source
    assert re.sub(r"(?m)^%.*", "", source).isascii()
