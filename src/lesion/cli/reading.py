"""Commands that need no model."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

import lesion
from lesion.cli import options as shared
from lesion.cli.auditing import show_run
from lesion.cli.options import answer, numbers


def families(
    atlas: Annotated[Path, Argument(help="A run folder, or the paper's atlas_mass.json.")],
    method: Annotated[str | None, Option(help="Such as contrast, lift, causal, risk_difference or reap.")] = None,
    scope: Annotated[str | None, Option(help="layer or tied.")] = None,
    size: Annotated[int | None, Option(help="Experts a layer.")] = None,
    exclude: Annotated[str | None, Option(help="Expert numbers to leave out, such as 1,2.")] = None,
    layers: Annotated[str | None, Option(help="Only these layers, such as 4-11.")] = None,
    export: Annotated[Path | None, Option(help="Write each family to this folder, for lesion.mask.")] = None,
    as_json: shared.Json = False,
) -> None:
    """Choose families from a stored atlas."""
    from lesion.report.terminal import show_families
    from lesion.tools.families import find_families

    found = find_families(
        atlas, method, scope, size, numbers(exclude, "--exclude"), numbers(layers, "--layers"), export
    )
    answer(found, as_json, show_families)


def report(
    folder: shared.Run,
    export: Annotated[
        Path | None, Option(help="Also write figures (SVG, PDF) and tables (CSV, LaTeX) to this folder.")
    ] = None,
    as_json: shared.Json = False,
) -> None:
    """Verdict and report again, from the stored scores."""
    from lesion.report.console import say

    audit = lesion.load(folder)
    audit.report()
    show_run(folder, None, as_json)
    if export:
        say(f"Exported {len(audit.export(export))} files to {export}", aside=as_json)


def verify(folder: shared.Run, as_json: shared.Json = False) -> None:
    """Do the registration, the scores and the verdict still agree?"""
    from lesion.records.answers import Verification
    from lesion.report.terminal import show_verification

    faults = lesion.load(folder).verify()
    answer(Verification(ok=not any(faults.values()), faults=faults), as_json, show_verification)
    raise Exit(1 if any(faults.values()) else 0)


def compare(
    folders: Annotated[list[Path], Argument(metavar="DIR DIR...", help="Run folders.")], as_json: shared.Json = False
) -> None:
    """Runs side by side, with what flipped."""
    from lesion.report.terminal import show_comparison
    from lesion.store.folder import RunFolder
    from lesion.tools.comparison import compare_runs

    answer(compare_runs(list(map(RunFolder, folders))), as_json, show_comparison)
