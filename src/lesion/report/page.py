"""The report: one HTML file that opens offline."""

import hashlib
import re
from base64 import b64encode
from collections import Counter
from collections.abc import Mapping
from importlib.resources import files

import pandas as pd
from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup
from matplotlib.figure import Figure

from lesion.core.experts import in_words, spans
from lesion.core.text import listed, plural
from lesion.followups.kinds import FOLLOW_UPS
from lesion.records.verdict import Verdict
from lesion.report import cards, discovery, tables, wording
from lesion.report.damage import most_affected
from lesion.report.drawing import rendered
from lesion.report.explorer import explorer
from lesion.report.methods import methods
from lesion.report.results import Results, strongest_first
from lesion.store.cards import stored_cards

MOST_CARDS, MOST_ROWS = 60, 2000
"""In the page, and in one of its tables."""
SCRIPTS = ("data.js", "colours.js", "card.js", "explorer.js")


def _tally(verdict: Verdict) -> str:
    counts = Counter(family.verdict for _, family in strongest_first(verdict))
    if not counts:
        return "No family was tested."
    tested = "One family was" if counts.total() == 1 else f"{counts.total()} families were"
    found = listed(f"{count} {name.replace('_', ' ')}" for name, count in counts.items())
    return f"{tested} tested: {found}."


TEMPLATES = Environment(
    loader=PackageLoader("lesion.report"), autoescape=True, undefined=StrictUndefined, trim_blocks=True
)
TEMPLATES.globals.update(wording=wording, card_words=cards, search_words=discovery, kinds=FOLLOW_UPS)
TEMPLATES.globals.update(shown=tables.shown, spans=spans, in_words=in_words, plural=plural, most_rows=MOST_ROWS)
TEMPLATES.globals.update(strongest_first=strongest_first, tally=_tally)


def _inline(figure: Figure) -> Markup:
    svg = rendered(figure, "svg").decode()
    return Markup(re.sub(r"\s*\n\s*", " ", svg[svg.index("<svg") :]))  # matplotlib has escaped the text in it


def page(results: Results, frames: Mapping[str, pd.DataFrame], figures: Mapping[str, Figure]) -> str:
    script = "\n".join((files("lesion.report") / "templates" / name).read_text("utf-8") for name in SCRIPTS)
    kept = stored_cards(results.folder)
    return TEMPLATES.get_template("report.html.j2").render(
        **vars(results),
        tables=frames,
        figures={name: _inline(figure) for name, figure in figures.items()},
        affected=list(most_affected(results)),
        engine=results.folder.scores.record(),
        methods=methods(results.registration, results.versions),
        cards=kept[:MOST_CARDS],
        more_cards=len(kept[MOST_CARDS:]),
        explorer=explorer(results, kept[:MOST_CARDS]),
        script=Markup(script),
        script_hash=b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def summary(results: Results, frames: Mapping[str, pd.DataFrame]) -> str:
    """What a notebook shows."""
    parts = (TEMPLATES.get_template(name) for name in ("summary.html.j2", "rules.html.j2"))
    return "".join(part.render(verdict=results.verdict, tables=frames) for part in parts)
