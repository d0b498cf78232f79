"""Options that several commands share."""

import json
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from lesion.core.errors import LesionError

Json = Annotated[bool, Option("--json", help="Print the result as JSON.")]
Run = Annotated[Path, Argument(metavar="DIR", help="A run folder.")]
Memory = Annotated[
    str | None, Option(help="Cap what weights and activations may take, such as 8GB. Larger models are streamed.")
]
Device = Annotated[str | None, Option(help="cpu, cuda or cuda:1. Default: the GPU, if there is one.")]
DeviceMap = Annotated[bool, Option("--device-map", help="Split the model over all GPUs with transformers' device map.")]
RemoteCode = Annotated[bool, Option("--trust-remote-code", help="Let the model's repository run its own code.")]
TensorParallel = Annotated[int, Option(min=1, help="vLLM: tensor-parallel workers.")]
PipelineParallel = Annotated[int, Option(min=1, help="vLLM: pipeline stages.")]
ExpertParallel = Annotated[bool, Option("--expert-parallel", help="vLLM: split the experts between the workers.")]
Vllm = Annotated[str, Option(metavar="JSON", help="vLLM: more arguments, such as '{\"gpu_memory_utilization\": 0.8}'.")]


def numbers(text: str | None, option: str) -> list[int] | None:
    """`1,2,5-7`."""
    if text is None:
        return None
    found: list[int] = []
    for part in text.replace(",", " ").split():
        ends = re.fullmatch(r"(\d{1,6})(?:-(\d{1,6}))?", part)
        run = range(int(ends[1]), int(ends[2] or ends[1]) + 1) if ends else None
        if not run:
            raise LesionError(f"{option} takes numbers such as 1,2,5-7, and not {text!r}.")
        found += run
    return found


def vllm_options(tensor: int, pipeline: int, expert: bool, more: str) -> dict[str, Any]:
    try:
        arguments = dict(json.loads(more))
    except (ValueError, TypeError) as error:
        raise LesionError("--vllm takes a JSON object, such as '{\"max_num_seqs\": 64}'.") from error
    return {"tensor_parallel": tensor, "pipeline_parallel": pipeline, "expert_parallel": expert, "vllm": arguments}


def answer(result: Any, as_json: bool, show: Callable[[Any], None]) -> None:
    if "TORCHELASTIC_RUN_ID" in os.environ and os.environ.get("RANK", "0") != "0":
        return
    if as_json:
        print(json.dumps(result, indent=1))
    else:
        show(result)
