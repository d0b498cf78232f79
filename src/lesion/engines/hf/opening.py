"""Choose a device, and whether a checkpoint is loaded whole or streamed."""

import os
import warnings
from dataclasses import dataclass
from typing import Any

import torch

from lesion.core.errors import LesionError, first_line
from lesion.core.sizes import show_shortfall
from lesion.engines.checkpoint import Checkpoint
from lesion.engines.hf.memory import Footprint, footprint, free_memory
from lesion.engines.hf.streaming.model import StreamedModel
from lesion.engines.protocol import Options

CPU = torch.device("cpu")


@dataclass(frozen=True)
class Placement:
    device: torch.device
    footprint: Footprint
    budget: int
    streamed: bool
    fallback: str | None = None
    """Why the CPU stands in for an accelerator."""

    @property
    def weights_held(self) -> int:
        return self.footprint.streamed(self.device) if self.streamed else self.footprint.weights


def choose_device(wanted: str | None) -> tuple[torch.device, str | None]:
    """The device, and a word for the user if an accelerator had to be passed over."""
    gpus = torch.cuda.device_count()
    try:
        device = torch.device(wanted or ("cuda" if gpus else "mps" if torch.backends.mps.is_available() else "cpu"))
    except RuntimeError as error:
        raise LesionError(f"Unknown device {wanted!r}. Use cpu, cuda or cuda:1.") from error
    if device.type == "cpu":
        return CPU, None
    if device.type == "mps":
        return CPU, "Running on the CPU: lesion does not use Apple's MPS."
    if device.type != "cuda" or (device.index or 0) >= gpus:
        raise LesionError(f"Device {wanted} is not available; this machine has {gpus} CUDA GPUs. Leave out --device.")
    if device.index is None:
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0")) % gpus)
    fault = _cuda_fault(device)
    if fault is None:
        return device, None
    advice = f"torch cannot use the GPU ({fault}). Free it, update its driver, or install a torch built for both"
    if wanted:
        raise LesionError(f"Device {wanted} is not available: {advice}; or pass --device cpu.")
    return CPU, f"Running on the CPU: {advice}."


def _cuda_fault(device: torch.device) -> str | None:
    """torch counts a GPU even if its driver, or the card itself, is too old to run anything."""
    try:
        with warnings.catch_warnings(action="ignore"):
            torch.cuda.mem_get_info(device)
            torch.ones(1, device=device).item()
    except (RuntimeError, AssertionError) as error:
        return first_line(error)
    return None


def place(checkpoint: Checkpoint, options: Options) -> Placement:
    """Sizes are those of unpacked weights, which is how a quantized checkpoint is held."""
    checkpoint.require_unpackable()
    device, fallback = choose_device(options.device)
    needs = footprint(checkpoint.outline, checkpoint.routers)
    budget = min(free_memory(device), options.memory or 2**62)
    fits = needs.weights + needs.least_room(device) <= budget
    return Placement(device, needs, budget, not (fits or options.device_map), fallback)


def require_room(checkpoint: Checkpoint, placement: Placement, options: Options) -> None:
    needed = placement.weights_held + placement.footprint.least_room(placement.device)
    if placement.streamed and needed > placement.budget:
        need, have = show_shortfall(needed, placement.budget)
        if placement.budget == options.memory:
            limit = f"--memory allows {have}. Raise it to {need.replace(' ', '')} or more"
        else:
            limit = f"{placement.device} has {have} free. Free more, or use a larger device"
        raise LesionError(f"Even one layer at a time, {checkpoint.name} needs {need}, and {limit}.")


def open_model(checkpoint: Checkpoint, placement: Placement, options: Options) -> Any:
    if placement.streamed:
        return StreamedModel(checkpoint, placement.device)
    try:
        return checkpoint.load("auto" if options.device_map and not placement.fallback else placement.device)
    except torch.OutOfMemoryError as error:
        raise LesionError(
            "The weights do not fit the device. Pass --memory to stream them, or --device-map."
        ) from error
