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
    memory: shared.Memory = None,
    device: shared.Device = None,
    device_map: shared.DeviceMap = False,
    tensor_parallel: shared.TensorParallel = 1,
    pipeline_parallel: shared.PipelineParallel = 1,
    expert_parallel: shared.ExpertParallel = False,
    vllm: shared.Vllm = "{}",
    no_cache: shared.NoCache = False,
    as_json: shared.Json = False,
) -> None:
    """Effect against the number of experts ablated."""
    how = shared.engine_options(memory, device, device_map, tensor_parallel, pipeline_parallel, expert_parallel, vllm)
    where = _where(pass_name, items, draws, model, remote_code)
    _show(
        lesion.load(folder).dose(family, shared.numbers(sizes, "--sizes"), cache=not no_cache, **where, **how), as_json
    )


def scan(
    folder: shared.Run,
    window: Annotated[int, Option(help="Layers ablated at a time.")] = 1,
    family: Family = None,
    pass_name: PassName = None,
    items: Items = None,
    draws: Draws = None,
    model: shared.MovedModel = None,
    remote_code: shared.RemoteCode = False,
    memory: shared.Memory = None,
    device: shared.Device = None,
    device_map: shared.DeviceMap = False,
    tensor_parallel: shared.TensorParallel = 1,
    pipeline_parallel: shared.PipelineParallel = 1,
    expert_parallel: shared.ExpertParallel = False,
    vllm: shared.Vllm = "{}",
    no_cache: shared.NoCache = False,
    as_json: shared.Json = False,
) -> None:
    """Where a family acts, a window of layers at a time."""
    how = shared.engine_options(memory, device, device_map, tensor_parallel, pipeline_parallel, expert_parallel, vllm)
    where = _where(pass_name, items, draws, model, remote_code)
    _show(lesion.load(folder).scan(family, window, cache=not no_cache, **where, **how), as_json)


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
    memory: shared.Memory = None,
    device: shared.Device = None,
    device_map: shared.DeviceMap = False,
    tensor_parallel: shared.TensorParallel = 1,
    pipeline_parallel: shared.PipelineParallel = 1,
    expert_parallel: shared.ExpertParallel = False,
    vllm: shared.Vllm = "{}",
    no_cache: shared.NoCache = False,
    as_json: shared.Json = False,
) -> None:
    """Force a family on, or favour it."""
    how = shared.engine_options(memory, device, device_map, tensor_parallel, pipeline_parallel, expert_parallel, vllm)
    where = _where(pass_name, items, draws, model, remote_code)
    _show(
        lesion.load(folder).inject(family, strength, count, prompts=prompt or [], cache=not no_cache, **where, **how),
        as_json,
    )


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
    memory: shared.Memory = None,
    device: shared.Device = None,
    device_map: shared.DeviceMap = False,
    tensor_parallel: shared.TensorParallel = 1,
    pipeline_parallel: shared.PipelineParallel = 1,
    expert_parallel: shared.ExpertParallel = False,
    vllm: shared.Vllm = "{}",
    no_cache: shared.NoCache = False,
    as_json: shared.Json = False,
) -> None:
    """Register an exploratory lead, and test it on items that were never scored."""
    how = shared.engine_options(memory, device, device_map, tensor_parallel, pipeline_parallel, expert_parallel, vllm)
    chosen = shared.numbers(layers, "--layers")
    lesion.load(folder).confirm(
        family, out, chosen, size, given, study, remote_code, until=until, cache=not no_cache, **how
    )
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
