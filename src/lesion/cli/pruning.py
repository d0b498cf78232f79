"""`lesion keep` and `lesion prune`."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

import lesion
from lesion.cli import options as shared

Passes = Annotated[
    list[str] | None,
    Option("--pass", help="Test only in this pass. May be repeated. Default: all that do not generate."),
]
Items = Annotated[int | None, Option(help="Test on only this many items an axis.")]
Draws = Annotated[int, Option(help="Random choices to compare with.")]
Rounds = Annotated[int, Option(help="Rounds of swapping kept experts for dropped ones.")]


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
    memory: shared.Memory = None,
    device: shared.Device = None,
    device_map: shared.DeviceMap = False,
    tensor_parallel: shared.TensorParallel = 1,
    pipeline_parallel: shared.PipelineParallel = 1,
    expert_parallel: shared.ExpertParallel = False,
    vllm: shared.Vllm = "{}",
    as_json: shared.Json = False,
) -> None:
    """Keep only some experts a layer for an axis, and measure what that costs."""
    from lesion.records.keeping import Kept
    from lesion.report.keeping import show_kept

    how = shared.engine_options(memory, device, device_map, tensor_parallel, pipeline_parallel, expert_parallel, vllm)
    found = lesion.load(folder).keep(axis, count, passes or (), items, draws, rounds, model, remote_code, **how)
    shared.answer(Kept.model_validate(found), as_json, show_kept)


def prune(
    model: Annotated[str, Argument(help="A Hub id or a folder.")],
    out: Annotated[Path, Option(help="A new folder for the checkpoint.")],
    drop: Annotated[
        str, Option(metavar="FAMILY", help="A family's file, pairs such as 5.4,23.21, or 3,7 for every layer.")
    ],
    fit: Annotated[
        Literal["pad", "trim"] | None, Option(help="If layers would lose unequal counts: drop more experts, or fewer.")
    ] = None,
    data: Annotated[str | None, Option(metavar="FILE", help="With --fit: text to weigh the experts on.")] = None,
    proof: Annotated[bool, Option(help="Check on a few texts that the result equals the mask.")] = True,
    revision: str = "main",
    memory: shared.Memory = None,
    device: shared.Device = None,
    device_map: shared.DeviceMap = False,
    remote_code: shared.RemoteCode = False,
    as_json: shared.Json = False,
) -> None:
    """Write a smaller checkpoint that stock transformers loads."""
    from lesion.engines.checkpoint import Checkpoint
    from lesion.engines.protocol import Options
    from lesion.report.progress import ShownProgress
    from lesion.report.pruning import show_pruned
    from lesion.tools.named_experts import named_experts
    from lesion.tools.pruning import prune as pruning

    options = Options.of(memory, device=device, device_map=device_map)
    settings = pruning.Settings(fit, data, prove=proof, options=options, progress=ShownProgress())
    checkpoint = Checkpoint(model, revision, remote_code=remote_code)
    pruned = pruning.prune(checkpoint, named_experts(drop, checkpoint.routers.layout), out, settings)
    shared.answer(pruned.model_dump(mode="json"), as_json, lambda _: show_pruned(pruned))
