"""Choose a device, and whether a checkpoint is loaded whole or streamed."""

import os
from dataclasses import dataclass
from typing import Any

import torch

from lesion.core.errors import LesionError
from lesion.core.sizes import show_bytes
from lesion.engines.checkpoint import Checkpoint
from lesion.engines.hf.memory import Footprint, footprint, free_memory
from lesion.engines.hf.streaming.model import StreamedModel
from lesion.engines.protocol import Options


@dataclass(frozen=True)
class Placement:
    device: torch.device
    footprint: Footprint
    budget: int
    streamed: bool

    @property
    def weights_held(self) -> int:
        return self.footprint.streamed(self.device) if self.streamed else self.footprint.weights


def choose_device(wanted: str | None) -> torch.device:
    gpus = torch.cuda.device_count()
    try:
        device = torch.device(wanted or ("cuda" if gpus else "cpu"))
    except RuntimeError as error:
        raise LesionError(f"Unknown device {wanted!r}. Use cpu, cuda or cuda:1.") from error
    if device.type not in ("cpu", "cuda") or (device.type == "cuda" and (device.index or 0) >= gpus):
        raise LesionError(f"Device {wanted} is not available; this machine has {gpus} CUDA GPUs. Leave out --device.")
    if device.type == "cuda" and device.index is None:
        return torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0")) % gpus)
    return device


def place(checkpoint: Checkpoint, options: Options) -> Placement:
    device = choose_device(options.device)
    needs = footprint(checkpoint.outline, checkpoint.routers)
    budget = min(free_memory(device), options.memory or 2**62)
    fits = needs.weights + needs.least_room(device) <= budget
    return Placement(device, needs, budget, not (fits or options.device_map or checkpoint.quantization))


def require_room(checkpoint: Checkpoint, placement: Placement, options: Options) -> None:
    needed = placement.weights_held + placement.footprint.least_room(placement.device)
    if placement.streamed and needed > placement.budget:
        raise LesionError(
            f"Even one layer at a time, this model needs {show_bytes(needed)}, and it may take "
            f"{show_bytes(placement.budget)}. Raise --memory, or use a larger device."
        )
    if checkpoint.quantization and options.memory and needed > options.memory:
        raise LesionError("A quantized checkpoint cannot be streamed. Leave out --memory, or use the vllm engine.")


def open_model(checkpoint: Checkpoint, placement: Placement, options: Options) -> Any:
    if placement.streamed:
        return StreamedModel(checkpoint, placement.device)
    try:
        return checkpoint.load("auto" if options.device_map else placement.device)
    except torch.OutOfMemoryError as error:
        raise LesionError(
            "The weights do not fit the device. Pass --memory to stream them, or --device-map."
        ) from error
