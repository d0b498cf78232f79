"""Follow-up experiments on a finished run."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

import lesion
from lesion.cli import options as shared
from lesion.cli.auditing import show_run

Family = Annotated[str | None, Option(help="Default: each registered family.")]
PassName = Annotated[str | None, Option("--pass", help="Default: the family's first likelihood pass.")]
Items = Annotated[int | None, Option(help="Use only this many items an axis.")]
Draws = Annotated[int | None, Option(help="Random sets for each step. Default: as registered.")]


@shared.with_engine_options
def dose(
    folder: shared.Run,
    sizes: Annotated[
        str | None, Option(help="Experts a layer, such as 1,2,4. Default: doubling, to all but k.")
    ] = None,
    family: Family = None,
    pass_name: PassName = None,
    items: Items = None,
    draws: Draws = None,
    model: shared.MovedModel = None,
    remote_code: shared.RemoteCode = False,
    as_json: shared.Json = False,
    **how: Any,
) -> None:
    """Effect against the number of experts ablated."""
    where = _where(pass_name, items, draws, model, remote_code)
    _show(lesion.load(folder).dose(family, shared.numbers(sizes, "--sizes"), **where, **how), as_json)


@shared.with_engine_options
def scan(
    folder: shared.Run,
    window: Annotated[int, Option(help="Layers ablated at a time.")] = 1,
    family: Family = None,
    pass_name: PassName = None,
    items: Items = None,
    draws: Draws = None,
    model: shared.MovedModel = None,
    remote_code: shared.RemoteCode = False,
    as_json: shared.Json = False,
    **how: Any,
) -> None:
    """Where a family acts, a window of layers at a time."""
    where = _where(pass_name, items, draws, model, remote_code)
    _show(lesion.load(folder).scan(family, window, **where, **how), as_json)


@shared.with_engine_options
def inject(
    folder: shared.Run,
    strength: Annotated[float | None, Option(help="Favour the whole family by this many standard deviations.")] = None,
    count: Annotated[int | None, Option(help="Members to force on in each layer. Default: all, up to k.")] = None,
    prompt: Annotated[list[str] | None, Option(help="Text to continue in the samples. May be repeated.")] = None,
    family: Family = None,
    pass_name: PassName = None,
    items: Items = None,
    draws: Draws = None,
    model: shared.MovedModel = None,
    remote_code: shared.RemoteCode = False,
    as_json: shared.Json = False,
    **how: Any,
) -> None:
    """Force a family on, or favour it."""
    where = _where(pass_name, items, draws, model, remote_code)
    _show(
        lesion.load(folder).inject(family, strength, count, prompts=prompt or [], **where, **how),
        as_json,
    )


@shared.with_engine_options
def confirm(
    folder: shared.Run,
    family: Annotated[str, Option(help="The axis or group.")],
    out: Annotated[Path, shared.OUT],
    layers: Annotated[str | None, Option(help="Keep only these layers of the family, such as 4-11.")] = None,
    size: Annotated[int | None, Option(help="Experts a layer, as in `dose`.")] = None,
    given: Annotated[Path | None, Option(help="A family's file, in place of the registered family.")] = None,
    study: Annotated[Path | None, Option(help="The study file, if it or its corpora have moved.")] = None,
    until: shared.Until = None,
    remote_code: shared.RemoteCode = False,
    as_json: shared.Json = False,
    **how: Any,
) -> None:
    """Register an exploratory lead, and test it on items that were never scored."""
    chosen = shared.numbers(layers, "--layers")
    lesion.load(folder).confirm(family, out, chosen, size, given, study, remote_code, until=until, **how)
    show_run(out, until, as_json)


def _where(
    pass_name: str | None, items: int | None, draws: int | None, model: Path | None, remote_code: bool
) -> dict[str, Any]:
    return {"pass_name": pass_name, "items": items, "draws": draws, "model": model, "trust_remote_code": remote_code}


def _show(documents: list[dict[str, Any]], as_json: bool) -> None:
    from lesion.records.followup import FollowUpResult
    from lesion.report.terminal import show_followups

    results = [FollowUpResult.model_validate(each) for each in documents]
    shared.answer({"experiments": results}, as_json, lambda _: show_followups(results))
