"""`lesion.run`, `lesion.load` and `lesion.compare`."""

import os
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from lesion.audit import followups
from lesion.audit.conclusion import conclude
from lesion.audit.evaluation import Experiment, evaluate
from lesion.audit.followups import Subject
from lesion.audit.stored import load_atlas
from lesion.audit.team import joined
from lesion.audit.verification import verify
from lesion.core.errors import LesionError
from lesion.core.experts import ExpertSet, from_json
from lesion.core.progress import Progress
from lesion.engines.protocol import Options
from lesion.items.sampling import read_pools
from lesion.report import tables
from lesion.report.progress import ShownProgress
from lesion.report.results import Results
from lesion.store.files import read_document, write_document, write_text
from lesion.store.folder import RunFolder
from lesion.store.scores import SCHEMA
from lesion.study.schema import Study
from lesion.tools.comparison import compare_runs

if TYPE_CHECKING:
    from matplotlib.figure import Figure

PathLike = str | os.PathLike[str]


class Audit:
    """A run folder. Reading it needs no model."""

    def __init__(self, path: PathLike) -> None:
        self._folder = RunFolder(path)
        self._folder.require(self._folder.run)
        self.path: Path = self._folder.path

    @property
    def verdict(self) -> dict[str, Any]:
        return read_document(self._folder.require(self._folder.verdict))

    @property
    def registration(self) -> dict[str, Any]:
        return self._folder.registered()

    @property
    def families(self) -> dict[str, ExpertSet]:
        """Ready for `lesion.mask`."""
        return {axis: from_json(experts) for axis, experts in self.registration["families"].items()}

    @property
    def followups(self) -> dict[str, dict[str, Any]]:
        return {place.name: read_document(place / "result.json") for place in self._folder.followups()}

    @property
    def scores(self) -> pd.DataFrame:
        """A row for each pass, condition, axis and item, with what was generated."""
        return self._folder.scores.frame(SCHEMA.names, self.registration["hash"])

    @cached_property
    def tables(self) -> dict[str, pd.DataFrame]:
        return tables.all_tables(self._results)

    @cached_property
    def figures(self) -> dict[str, "Figure"]:
        from lesion.report.figures import all_figures

        return all_figures(self._results)

    def report(self) -> Path:
        """Compute the verdict again from the stored scores, and write it and the report."""
        write_document(self._folder.verdict, conclude(self._folder))
        for place in self._folder.followups():
            write_document(place / "result.json", evaluate(place, self.registration))
        return self._write_page()

    def export(self, folder: PathLike) -> list[Path]:
        """Write each figure as SVG and PDF, and each table as CSV and LaTeX."""
        from lesion.report.export import export

        return export(Path(folder), self.tables, self.figures)

    def verify(self) -> dict[str, str | None]:
        """For each check, what is wrong, or None."""
        return verify(self._folder)

    def dose(self, family: str | None = None, sizes: Sequence[int] | None = None, **where: Any) -> list[dict[str, Any]]:
        """Effect against the number of experts ablated: for the family, the shared core and random sets."""
        return self._follow_up(lambda subject: followups.dose(subject, sizes), family, **where)

    def scan(self, family: str | None = None, window: int = 1, **where: Any) -> list[dict[str, Any]]:
        """The family ablated in one window of layers at a time."""
        return self._follow_up(lambda subject: followups.scan(subject, window), family, **where)

    def inject(
        self, family: str | None = None, strength: float | None = None, count: int | None = None, **where: Any
    ) -> list[dict[str, Any]]:
        """The family's strongest members forced on, or with `strength`, all of it favoured."""
        return self._follow_up(lambda subject: followups.inject(subject, strength, count), family, **where)

    def _follow_up(
        self,
        design: Callable[[Subject], Experiment],
        family: str | None,
        pass_name: str | None = None,
        items: int | None = None,
        draws: int | None = None,
        prompts: Sequence[str] = (),
        model: str | None = None,
        trust_remote_code: bool = False,
        progress: bool = True,
        **options: Any,
    ) -> list[dict[str, Any]]:
        experiments = [design(subject) for subject in followups.subjects(self._folder, family, pass_name, items, draws)]
        how = Options.of(**options)
        from lesion.audit.followup_run import follow_up

        with joined() as team:
            shown = ShownProgress() if progress and team.leads else Progress()
            return follow_up(
                self._folder, experiments, how, team, shown, self._write_page, model, prompts, trust_remote_code
            )

    @cached_property
    def _results(self) -> Results:
        versions = read_document(self._folder.run)["versions"]
        return Results(
            self._folder, self.verdict, self.registration, versions, load_atlas(self._folder), self.followups
        )

    def _write_page(self) -> Path:
        from lesion.report.page import page

        for stale in ("_results", "tables", "figures"):
            vars(self).pop(stale, None)
        write_text(self._folder.report, page(self._results, self.tables, self.figures))
        return self._folder.report

    def __repr__(self) -> str:
        return f"lesion.load({str(self.path)!r})"

    def _repr_html_(self) -> str | None:
        from lesion.report.page import summary

        return summary(self._results, self.tables) if self._folder.verdict.exists() else None


def load(path: PathLike) -> Audit:
    return Audit(path)


def run(
    study: Study | PathLike, out: PathLike, until: str | None = None, progress: bool = True, **options: Any
) -> Audit:
    """Run a study, or resume it. `options` are those of `lesion run`, such as `memory="8GB"` or `device="cpu"`."""
    if until not in (None, "atlas", "register"):
        raise LesionError(f"Cannot stop at {until!r}. Choose atlas or register.")
    how = Options.of(**options)
    study = study if isinstance(study, Study) else Study.from_file(study)
    pools = read_pools(study)  # before torch is imported, so that a wrong path is told at once
    from lesion.audit.run import run_audit

    with joined() as team:
        shown = ShownProgress() if progress and team.leads else Progress()
        run_audit(study, pools, RunFolder(out), until, how, team, shown, lambda: Audit(out)._write_page())
    return Audit(out)


def compare(*runs: Audit | PathLike) -> dict[str, Any]:
    """Runs side by side: what differs between them, each family's results, and what flipped."""
    return compare_runs([RunFolder(each.path if isinstance(each, Audit) else each) for each in runs])
