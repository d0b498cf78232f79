"""The report: one HTML file that opens offline."""

import re
from collections.abc import Mapping

import pandas as pd
from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup
from matplotlib.figure import Figure

from lesion.core.experts import in_words, spans
from lesion.followups.kinds import FOLLOW_UPS
from lesion.report import tables, wording
from lesion.report.damage import most_affected
from lesion.report.drawing import rendered
from lesion.report.methods import methods
from lesion.report.results import Results

TEMPLATES = Environment(
    loader=PackageLoader("lesion.report"), autoescape=True, undefined=StrictUndefined, trim_blocks=True
)
TEMPLATES.globals.update(wording=wording, shown=tables.shown, spans=spans, in_words=in_words, kinds=FOLLOW_UPS)


def _inline(figure: Figure) -> Markup:
    svg = rendered(figure, "svg").decode()
    return Markup(re.sub(r"\s*\n\s*", " ", svg[svg.index("<svg") :]))  # matplotlib has escaped the text in it


def page(results: Results, frames: Mapping[str, pd.DataFrame], figures: Mapping[str, Figure]) -> str:
    return TEMPLATES.get_template("report.html.j2").render(
        **vars(results),
        tables=frames,
        figures={name: _inline(figure) for name, figure in figures.items()},
        affected=list(most_affected(results)),
        engine=results.folder.scores.record(),
        methods=methods(results.registration, results.versions),
    )


def summary(results: Results, frames: Mapping[str, pd.DataFrame]) -> str:
    """What a notebook shows."""
    return TEMPLATES.get_template("summary.html.j2").render(verdict=results.verdict, tables=frames)
