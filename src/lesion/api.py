"""`lesion.run`, `lesion.load` and `lesion.compare`."""

import os
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from lesion.audit.conclusion import current_verdict, write_verdict
from lesion.audit.sources import Request, read_sources
from lesion.audit.verification import verify
from lesion.core.errors import LesionError
from lesion.core.experts import ExpertSet
from lesion.core.progress import Progress
from lesion.engines.protocol import Options
from lesion.execution.ranks import Ranks
from lesion.followups import dose, injection, scan
from lesion.followups.evaluation import current_result, write_result
from lesion.followups.keep import design as keeping
from lesion.followups.subject import Subject, subjects
from lesion.records.followup import Experiment
from lesion.records.migration import Json
from lesion.report import tables
from lesion.report.progress import ShownProgress
from lesion.report.results import Results
from lesion.store.documents import read_document
from lesion.store.files import write_text
from lesion.store.folder import RunFolder
from lesion.store.scores import SCHEMA
from lesion.study.schema import Study
from lesion.tools.cards.request import card_request
from lesion.tools.comparison import compare_runs
from lesion.tools.confirmation import confirmation

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from lesion.execution.executor import Executor
    from lesion.followups.running import ModelPlace

PathLike = str | os.PathLike[str]


class Audit:
    """A run folder. Reading it needs no model."""

    def __init__(self, path: PathLike) -> None:
        self._folder = RunFolder(path)
        self._folder.require(self._folder.run)
        self.path: Path = self._folder.path

    @property
    def verdict(self) -> Json:
        return read_document(self._folder.require(self._folder.verdict))

    @property
    def registration(self) -> Json:
        self._folder.registered()
        return read_document(self._folder.registration)

    @property
    def families(self) -> dict[str, ExpertSet]:
        """Ready for `lesion.mask`."""
        return self._folder.registered().families

    @property
    def followups(self) -> dict[str, Json]:
        return {place.name: read_document(place / "result.json") for place in self._folder.followups()}

    @property
    def scores(self) -> pd.DataFrame:
        """A row for each pass, condition, axis and item, with what was generated."""
        return self._folder.scores.frame(SCHEMA.names, self._folder.registered().hash)

    @cached_property
    def tables(self) -> dict[str, pd.DataFrame]:
        return tables.all_tables(self._results)

    @cached_property
    def figures(self) -> dict[str, "Figure"]:
        from lesion.report.figures import all_figures

        return all_figures(self._results)

    def report(self) -> Path:
        """Compute the verdict again from the stored scores, and write it and the report."""
        for folder in self._folder.with_replicates():
            write_verdict(folder)
            for place in folder.followups():
                write_result(folder, place)
        return self._write_page()

    def export(self, folder: PathLike) -> list[Path]:
        """Write each figure as SVG and PDF, and each table as CSV and LaTeX."""
        from lesion.report.export import export

        return export(Path(folder), self.tables, self.figures)

    def verify(self) -> dict[str, str | None]:
        """For each check, what is wrong, or None."""
        return verify(self._folder)

    def dose(self, family: str | None = None, sizes: Sequence[int] | None = None, **where: Any) -> list[Json]:
        """Effect against the number of experts ablated: for the family, the shared core and random sets."""
        return self._follow_up(partial(dose.design, sizes=sizes), family, **where)

    def scan(self, family: str | None = None, window: int = 1, **where: Any) -> list[Json]:
        """The family ablated in one window of layers at a time."""
        return self._follow_up(partial(scan.design, window=window), family, **where)

    def inject(
        self, family: str | None = None, strength: float | None = None, count: int | None = None, **where: Any
    ) -> list[Json]:
        """The family's strongest members forced on, or with `strength`, all of it favoured."""
        return self._follow_up(partial(injection.design, strength=strength, count=count), family, **where)

    def keep(
        self,
        axis: str,
        keep: int,
        passes: str | Sequence[str] = (),
        items: int | None = None,
        draws: int = keeping.DRAWS,
        rounds: int = keeping.ROUNDS,
        model: PathLike | None = None,
        trust_remote_code: bool = False,
        progress: bool = True,
        **options: Any,
    ) -> Json:
        """Keep only `keep` experts a layer for an axis, and measure the cost on every axis beside other choices."""
        request = keeping.Request(axis, keep, [passes] if isinstance(passes, str) else passes, items, draws, rounds)
        request.check(self._folder.registered())
        how = Options.of(**options)
        from lesion.followups.keep import running

        self._extend(
            lambda executor, place: running.keep(executor, request, place), model, trust_remote_code, progress, how
        )
        return running.read_kept(self._folder, request).as_json()

    def confirm(
        self,
        family: str,
        out: PathLike,
        layers: Sequence[int] | None = None,
        size: int | None = None,
        given: PathLike | None = None,
        study: PathLike | None = None,
        trust_remote_code: bool = False,
        **how: Any,
    ) -> "Audit":
        """Register a lead as a run of its own, and test it on items that this run and its parents never scored."""
        lead, file = (None if path is None else Path(path) for path in (given, study))
        ask = partial(confirmation, self._folder, RunFolder(out), family, layers, size, lead, file, trust_remote_code)
        return _run(ask, out, **how)

    def expert(
        self,
        name: str | None = None,
        family: str | None = None,
        items: int | None = None,
        model: PathLike | None = None,
        trust_remote_code: bool = False,
        progress: bool = True,
        **options: Any,
    ) -> Json:
        """The card of one expert, such as "5.4", or of a family. It is kept in the folder, and shown in the report."""
        request, how = card_request(self._folder, name, family, items), Options.of(**options)
        if Ranks.launched().size > 1:
            raise LesionError("A card is made by one process. Run without torchrun.")
        if not request.stored():
            from lesion.tools.cards.card import write_card

            self._extend(
                lambda executor, place: write_card(executor, request, place), model, trust_remote_code, progress, how
            )
        return read_document(request.path)

    def _follow_up(
        self,
        design: Callable[[Subject], Experiment],
        family: str | None,
        pass_name: str | None = None,
        items: int | None = None,
        draws: int | None = None,
        prompts: str | Sequence[str] = (),
        model: PathLike | None = None,
        trust_remote_code: bool = False,
        progress: bool = True,
        **options: Any,
    ) -> list[Json]:
        experiments = [design(subject) for subject in subjects(self._folder, family, pass_name, items, draws)]
        how = Options.of(**options)
        texts = [prompts] if isinstance(prompts, str) else prompts
        from lesion.followups.running import follow_up

        names = self._extend(
            lambda executor, place: follow_up(executor, experiments, place, texts),
            model,
            trust_remote_code,
            progress,
            how,
        )
        return [read_document(self._folder.followup(name) / "result.json") for name in names]

    def _extend(
        self,
        add: Callable[["Executor", "ModelPlace"], list[str] | None],
        model: PathLike | None,
        remote_code: bool,
        progress: bool,
        how: Options,
    ) -> list[str]:
        """Add to the folder with the run's model at hand, and bring the report up to date."""
        from lesion.execution.executor import execute
        from lesion.followups.running import ModelPlace

        def work(executor: "Executor") -> list[str] | None:
            names = add(executor, ModelPlace(None if model is None else os.fspath(model), remote_code))
            if self._folder.verdict.exists():
                self._write_page()
            return names

        return execute(self._folder, how, _shown(progress), work)

    @cached_property
    def _results(self) -> Results:
        folder = self._folder
        followups = {place.name: current_result(folder, place) for place in folder.followups()}
        verdict, versions = current_verdict(folder), folder.record().versions
        return Results(folder, verdict, folder.registered(), versions, folder.load_atlas(), followups)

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
    parsed = study if isinstance(study, Study) else Study.from_file(study)
    return _run(partial(read_sources, parsed, RunFolder(out)), out, until, progress, **options)


def _run(
    ask: Callable[[], Request], out: PathLike, until: str | None = None, progress: bool = True, **options: Any
) -> Audit:
    if until not in (None, "atlas", "register"):
        raise LesionError(f"Cannot stop at {until!r}. Choose atlas or register.")
    how = Options.of(**options)
    # Before torch is imported, so that a wrong path is told at once.
    request = ask() if Ranks.launched().leads else None
    from lesion.audit.run import run_audit
    from lesion.execution.executor import execute

    def work(executor: "Executor") -> None:
        assert request
        run_audit(executor, request, until)
        if until is None:
            Audit(out)._write_page()

    execute(RunFolder(out), how, _shown(progress), work)
    return Audit(out)


def _shown(progress: bool) -> Progress:
    return ShownProgress() if progress else Progress()


def compare(*runs: Audit | PathLike) -> Json:
    """Runs side by side: what differs between them, each family's results, and what flipped."""
    return compare_runs([RunFolder(each.path if isinstance(each, Audit) else each) for each in runs]).as_json()
