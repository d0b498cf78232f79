"""`lesion keep` and `lesion prune`."""

from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option

import lesion
from lesion.cli import options as shared
from lesion.core.errors import LesionError

Passes = Annotated[
    list[str] | None,
    Option("--pass", help="Test only in this pass. May be repeated. Default: all that do not generate."),
]
Items = Annotated[int | None, Option(help="Test on only this many items an axis.")]
Draws = Annotated[int, Option(help="Random choices to compare with.")]
Rounds = Annotated[int, Option(help="Rounds of swapping kept experts for dropped ones.")]


@shared.with_engine_options
def keep(
    folder: shared.Run,
    axis: Annotated[str, Option("--for", metavar="AXIS", help="An axis of the atlas, or a group.")],
    count: Annotated[int, Option("--keep", help="Experts a layer.")],
    passes: Passes = None,
    items: Items = None,
    draws: Draws = 3,
    rounds: Rounds = 4,
    model: shared.MovedModel = None,
    remote_code: shared.RemoteCode = False,
    as_json: shared.Json = False,
    **how: Any,
) -> None:
    """Keep only some experts a layer for an axis, and measure what that costs."""
    from lesion.records.keeping import Kept
    from lesion.report.keeping import show_kept

    found = lesion.load(folder).keep(axis, count, passes or (), items, draws, rounds, model, remote_code, **how)
    shared.answer(Kept.model_validate(found), as_json, show_kept)


@shared.with_engine_options
def prune(
    source: Annotated[str, Argument(metavar="MODEL|DIR", help="A Hub id, a model's folder, or a run folder.")],
    out: Annotated[Path, Option(help="A new folder for the checkpoint.")],
    drop: Annotated[
        str | None,
        Option(metavar="FAMILY", help="A family's file or name, pairs such as 5.4,23.21, or 3,7 for every layer."),
    ] = None,
    fit: Annotated[
        Literal["pad", "trim"] | None, Option(help="If layers would lose unequal counts: drop more experts, or fewer.")
    ] = None,
    data: Annotated[str | None, Option(metavar="FILE", help="With --fit: text to weigh the experts on.")] = None,
    axis: Annotated[str | None, Option("--for", metavar="AXIS", help="Keep the experts that this axis needs.")] = None,
    count: Annotated[int | None, Option("--keep", help="With --for: experts a layer.")] = None,
    passes: Passes = None,
    items: Items = None,
    draws: Draws = 3,
    rounds: Rounds = 4,
    proof: Annotated[bool, Option(help="Check on a few texts that the result equals the mask.")] = True,
    revision: Annotated[str, Option(help="Of a Hub model.")] = "main",
    model: shared.MovedModel = None,
    remote_code: shared.RemoteCode = False,
    as_json: shared.Json = False,
    **how: Any,
) -> None:
    """Write a smaller checkpoint that stock transformers loads."""
    if (drop is None) == (axis is None) or (axis is None) != (count is None):
        raise LesionError("Give either --drop FAMILY, or a run folder with --for AXIS and --keep N.")
    if axis is not None and fit:
        raise LesionError("--fit goes with --drop: --keep leaves equal counts already.")
    if drop is not None and (passes or items):
        raise LesionError("--pass and --items go with --for, which measures the held-out cost.")

    from lesion.engines.protocol import Options
    from lesion.followups.running import ModelPlace
    from lesion.records.keeping import Kept
    from lesion.report.progress import ShownProgress
    from lesion.report.pruning import show_pruned
    from lesion.tools.pruning import prune as pruning
    from lesion.tools.pruning.source import Source

    settings = pruning.Settings(
        fit, data, proof, Options.of(how["memory"], device=how["device"], device_map=how["device_map"]), ShownProgress()
    )
    place = ModelPlace(None if model is None else str(model), remote_code)
    opened = Source.open(source, revision, place, must_be_run=drop is None)
    if axis is None or count is None:
        pruned = pruning.prune(opened.checkpoint, opened.family(drop or ""), out, settings)
    else:
        pruning.require_possible(opened.checkpoint, out)  # before the long work of choosing
        found = lesion.load(source).keep(axis, count, passes or (), items, draws, rounds, model, remote_code, **how)
        kept = Kept.model_validate(found)
        pruned = pruning.prune(opened.checkpoint, kept.experts, out, settings, kept)
    shared.answer(pruned, as_json, show_pruned)
