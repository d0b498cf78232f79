"""Options that several commands share."""

import json
import os
from collections.abc import Callable
from functools import wraps
from inspect import Signature, signature
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from lesion.core.errors import LesionError
from lesion.core.text import parse_numbers

Json = Annotated[bool, Option("--json", help="Print the result as JSON.")]
Run = Annotated[Path, Argument(metavar="DIR", help="A run folder.")]
# Taken as it is. Typer would look for it, and on a network file system a rank would then remember that it was missing.
OUT = Option(parser=Path, metavar="DIR", help="The run folder. Name it again to resume.")
Until = Annotated[str | None, Option(metavar="atlas|register", help="Stop after this stage.")]
MovedModel = Annotated[Path | None, Option(help="Where the model's folder is now, if it has moved.")]
Memory = Annotated[
    str | None, Option(help="Cap what weights and activations may take, such as 8GB. Larger models are streamed.")
]
Device = Annotated[str | None, Option(help="cpu, cuda or cuda:1. Default: the GPU, if there is one.")]
DeviceMap = Annotated[bool, Option("--device-map", help="Split the model over all GPUs with transformers' device map.")]
NoCache = Annotated[bool, Option("--no-cache", help="Neither use nor keep results that studies share.")]
RemoteCode = Annotated[bool, Option("--trust-remote-code", help="Let the model's repository run its own code.")]
TensorParallel = Annotated[int, Option(min=1, help="vLLM: tensor-parallel workers.")]
PipelineParallel = Annotated[int, Option(min=1, help="vLLM: pipeline stages.")]
ExpertParallel = Annotated[bool, Option("--expert-parallel", help="vLLM: split the experts between the workers.")]
Vllm = Annotated[str, Option(metavar="JSON", help="vLLM: more arguments, such as '{\"gpu_memory_utilization\": 0.8}'.")]


def numbers(text: str | None, option: str) -> list[int] | None:
    """`1,2,5-7`."""
    if text is None:
        return None
    try:
        return parse_numbers(text)
    except ValueError as error:
        raise LesionError(f"For {option}, {error}") from error


def _engine_options(
    memory: Memory = None,
    device: Device = None,
    device_map: DeviceMap = False,
    tensor_parallel: TensorParallel = 1,
    pipeline_parallel: PipelineParallel = 1,
    expert_parallel: ExpertParallel = False,
    vllm: Vllm = "{}",
    no_cache: NoCache = False,
) -> dict[str, Any]:
    """As keyword arguments of the Python API."""
    try:
        arguments = dict(json.loads(vllm))
    except (ValueError, TypeError) as error:
        raise LesionError("--vllm takes a JSON object, such as '{\"max_num_seqs\": 64}'.") from error
    return {
        "memory": memory,
        "device": device,
        "device_map": device_map,
        "tensor_parallel": tensor_parallel,
        "pipeline_parallel": pipeline_parallel,
        "expert_parallel": expert_parallel,
        "vllm": arguments,
        "cache": not no_cache,
    }


def with_engine_options(command: Callable[..., None]) -> Callable[..., None]:
    """Typer reads a command's options off its signature. This adds the engine's, which arrive in `**how`."""
    own = [each for each in signature(command).parameters.values() if each.kind != each.VAR_KEYWORD]
    added = signature(_engine_options).parameters

    @wraps(command)
    def called(**given: Any) -> None:
        how = _engine_options(**{name: given.pop(name) for name in added})
        command(**given, **how)

    vars(called)["__signature__"] = Signature([*own, *added.values()])
    return called


def answer(result: Any, as_json: bool, show: Callable[[Any], None]) -> None:
    """`result` is JSON, or a record."""
    if "TORCHELASTIC_RUN_ID" in os.environ and os.environ.get("RANK", "0") != "0":
        return
    if as_json:
        print(json.dumps(result, indent=1, default=lambda record: record.as_json()))
    else:
        show(result)
