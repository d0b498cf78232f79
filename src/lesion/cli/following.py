"""Follow-up experiments on a finished run."""

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from lesion.cli import options as shared


def _follow_up(
    design: Callable[..., dict[str, Any]],
    own: dict[str, Any],
    folder: shared.Run,
    family: Annotated[str | None, Option(help="Default: each registered family.")] = None,
    pass_name: Annotated[str | None, Option("--pass", help="Default: the family's first likelihood pass.")] = None,
    items: Annotated[int | None, Option(help="Use only this many items an axis.")] = None,
    draws: Annotated[int | None, Option(help="Random sets for each step. Default: as registered.")] = None,
    model: Annotated[Path | None, Option(help="Where the model's folder is now, if it has moved.")] = None,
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
    import lesion
    from lesion.report.terminal import show_followups

    where = {
        "pass_name": pass_name,
        "items": items,
        "draws": draws,
        "model": model and str(model),
        "trust_remote_code": remote_code,
    }
    how = {"memory": memory, "device": device, "device_map": device_map}
    how |= shared.vllm_options(tensor_parallel, pipeline_parallel, expert_parallel, vllm)
    results = getattr(lesion.load(folder), design.__name__)(family, **design(**own), **where, **how)
    shared.answer({"experiments": results}, as_json, show_followups)


def _command(design: Callable[..., dict[str, Any]]) -> Callable[..., None]:
    """A command with the options of `design`, and those that all follow-ups share."""
    own = inspect.signature(design).parameters
    _, _, folder, *common = inspect.signature(_follow_up).parameters.values()

    def command(**given: Any) -> None:
        _follow_up(design, {name: given.pop(name) for name in own}, **given)

    parameters = [folder, *own.values(), *common]
    command.__name__, command.__doc__ = design.__name__, design.__doc__
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return command


@_command
def dose(
    sizes: Annotated[
        str | None, Option(help="Experts a layer, such as 1,2,4. Default: doubling, to all but k.")
    ] = None,
) -> dict[str, Any]:
    """Effect against the number of experts ablated."""
    return {"sizes": shared.numbers(sizes, "--sizes")}


@_command
def scan(window: Annotated[int, Option(help="Layers ablated at a time.")] = 1) -> dict[str, Any]:
    """Where a family acts, a window of layers at a time."""
    return {"window": window}


@_command
def inject(
    strength: Annotated[float | None, Option(help="Favour the whole family by this many standard deviations.")] = None,
    count: Annotated[int | None, Option(help="Members to force on in each layer. Default: all, up to k.")] = None,
    prompt: Annotated[list[str] | None, Option(help="Text to continue in the samples. May be repeated.")] = None,
) -> dict[str, Any]:
    """Force a family on, or favour it."""
    return {"strength": strength, "count": count, "prompts": prompt or []}
