"""Options that several commands share."""

import json
import os
from collections.abc import Callable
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


def vllm_options(tensor: int, pipeline: int, expert: bool, more: str) -> dict[str, Any]:
    try:
        arguments = dict(json.loads(more))
    except (ValueError, TypeError) as error:
        raise LesionError("--vllm takes a JSON object, such as '{\"max_num_seqs\": 64}'.") from error
    return {"tensor_parallel": tensor, "pipeline_parallel": pipeline, "expert_parallel": expert, "vllm": arguments}


def engine_options(
    memory: str | None, device: str | None, device_map: bool, tensor: int, pipeline: int, expert: bool, more: str
) -> dict[str, Any]:
    """As keyword arguments of the Python API."""
    return {"memory": memory, "device": device, "device_map": device_map} | vllm_options(tensor, pipeline, expert, more)


def answer(result: Any, as_json: bool, show: Callable[[Any], None]) -> None:
    """`result` is JSON, or a record."""
    if "TORCHELASTIC_RUN_ID" in os.environ and os.environ.get("RANK", "0") != "0":
        return
    if as_json:
        print(json.dumps(result, indent=1, default=lambda record: record.as_json()))
    else:
        show(result)
