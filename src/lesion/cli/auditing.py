"""Commands that start something."""

import os
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option

from lesion.cli import options as shared
from lesion.cli.options import answer
from lesion.core.errors import LesionError

DEMO_ADVICE = (
    "This demo used a few short, model-written texts an axis. For a real study:\n"
    "  lesion init languages --model YOUR_MODEL\n"
    "  lesion run study.toml --out runs/first"
)


def demo(
    out: Annotated[Path, Option(help="The run folder.")] = Path("lesion-demo"),
    device: shared.Device = None,
    no_cache: shared.NoCache = False,
    as_json: shared.Json = False,
) -> None:
    """Discover and test a module in a real model, on bundled text."""
    from lesion.report.console import say

    _audit(Path(__file__).parent.parent / "demo" / "study.toml", out, None, as_json, device=device, cache=not no_cache)
    say(DEMO_ADVICE, aside=as_json)


def init(
    model: Annotated[str, Option(help="A Hub id or a folder.")],
    preset: Annotated[str, Argument(help="languages, capabilities or paper.")] = "languages",
    out: Annotated[Path, Option(help="The file to write.")] = Path("study.toml"),
    data: Annotated[
        Path | None, Option(help="Use a folder of <corpus>/<axis>.jsonl files in place of the Hub.")
    ] = None,
    languages: Annotated[str, Option(help="Such as en,ar,swh_Latn.")] = "",
    items: Annotated[int | None, Option(min=8, help="Items an axis, in place of the preset's sizes.")] = None,
    given: Annotated[
        Path | None, Option(help="A JSON file of families to test, such as the paper's prereg_map.json.")
    ] = None,
    as_json: shared.Json = False,
) -> None:
    """Write a commented study file."""
    import tomllib

    from lesion.items.pools import cannot_run
    from lesion.records.answers import WrittenStudy
    from lesion.report.terminal import show_init
    from lesion.store.files import write_text
    from lesion.study.presets import Sources, render
    from lesion.study.schema import Study

    def from_study(path: Path) -> str:
        return (
            path.as_posix()
            if path.is_absolute()
            else Path(os.path.relpath(path.resolve(), out.resolve().parent)).as_posix()
        )

    if out.exists():
        raise LesionError(f"{out} exists already. Move it away, or choose another --out.")
    sources = Sources(data, from_study(data) if data else "")
    location = from_study(Path(model)) if os.path.isdir(model) else model
    text = render(
        preset, location, sources, languages.replace(",", " ").split(), items, from_study(given) if given else None
    )
    try:
        study = Study(**tomllib.loads(text))
    except LesionError as error:
        lacking = f" There is no data for {', '.join(sources.missing)}." if sources.missing else ""
        raise LesionError(f"These choices give no usable study: {error}{lacking}") from error
    write_text(out, text)
    written = WrittenStudy(study=str(out), passes=list(study.passes), missing=sources.missing, notes=cannot_run(study))
    answer(written, as_json, show_init)


def check(
    model: Annotated[str, Argument(help="A Hub id or a folder.")],
    revision: str = "main",
    memory: shared.Memory = None,
    device: shared.Device = None,
    remote_code: shared.RemoteCode = False,
    as_json: shared.Json = False,
) -> None:
    """Is this model supported, and is its masking exact?"""
    from lesion.engines.checkpoint import Checkpoint
    from lesion.engines.protocol import Options
    from lesion.report.check_output import show_check
    from lesion.tools.check import examine

    result = examine(Checkpoint(model, revision, None, remote_code), Options.of(memory, device=device))
    answer(result, as_json, show_check)
    raise Exit(0 if result.exact else 1)


@shared.with_engine_options
def run(
    study: Annotated[Path, Argument(help="A study file.")],
    out: Annotated[Path | None, shared.OUT] = None,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Print the work and its estimated time and memory, and stop.")
    ] = False,
    until: shared.Until = None,
    as_json: shared.Json = False,
    **how: Any,
) -> None:
    """Atlas, registration, ablations, verdict and report."""
    if dry_run:
        _plan(study, as_json, **how)
    elif out is None:
        raise LesionError("Name a folder for the results, such as --out runs/first.")
    else:
        _audit(study, out, until, as_json, **how)


def _plan(path: Path, as_json: bool, **how: Any) -> None:
    from lesion.study.schema import Study

    study = Study.from_file(path)
    from lesion.engines.protocol import Options
    from lesion.report.terminal import show_estimate
    from lesion.tools.dry_run import estimate

    answer(estimate(study, Options.of(**how)), as_json, show_estimate)


def _audit(study: Path, out: Path, until: str | None, as_json: bool, **how: Any) -> None:
    import lesion

    lesion.run(study, out, until, **how)
    show_run(out, until, as_json)


def show_run(out: Path, until: str | None, as_json: bool) -> None:
    from lesion.audit.conclusion import current_verdict
    from lesion.records.answers import Stop
    from lesion.report.terminal import show_stop, show_verdict
    from lesion.store.folder import RunFolder

    folder = RunFolder(out)
    if until is None:
        answer(current_verdict(folder), as_json, lambda verdict: show_verdict(verdict, out))
        return
    decided = folder.registered().model_dump(include={"hash", "families", "critical"}) if until == "register" else {}
    answer(Stop(out=str(out), until=until, **decided), as_json, show_stop)


def calibrate(
    seeds: Annotated[int, Option(min=1, help="Simulated studies, and planted models of each kind.")] = 10,
    as_json: shared.Json = False,
) -> None:
    """Measure the error rates where the answer is known."""
    from lesion.report.progress import ShownProgress
    from lesion.report.terminal import show_rates
    from lesion.tools.calibration.discovering import discovery_rates
    from lesion.tools.calibration.pipeline import planted_rates
    from lesion.tools.calibration.rules import coverage, rule_rates

    progress = ShownProgress()
    rates = rule_rates(range(seeds), progress) | coverage(max(1000, 20 * seeds))
    rates |= planted_rates(range(seeds), progress) | discovery_rates(range(seeds), progress)
    answer(rates, as_json, show_rates)
