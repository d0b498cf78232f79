"""Where a checkpoint would be held on either engine, and how much memory that takes, without loading it."""

import torch
from torch import nn

from lesion.engines.checkpoint import Checkpoint
from lesion.engines.hf.memory import footprint, free_memory
from lesion.engines.hf.opening import CPU, choose_device, place
from lesion.engines.protocol import Options
from lesion.records.base import Record
from lesion.routing.sites import is_other_modality

VLLM_SHARE = 0.9
"""Of each GPU's memory, unless `gpu_memory_utilization` says otherwise."""


class Sizing(Record):
    engine: str
    device: str
    """The first device here, as torch names it."""
    devices: int
    """How many the weights are split between."""
    streamed: bool
    weights_bytes: int
    """The whole model, as this engine holds it."""
    memory_bytes: int
    """With working room, on each device."""
    available_bytes: int | None
    """On each device. None if this machine lacks the devices that the run asks for."""
    active_parameters: int
    notes: list[str]

    @property
    def fits(self) -> bool:
        return self.available_bytes is None or self.memory_bytes <= self.available_bytes


def size_up(engine: str, checkpoint: Checkpoint, options: Options) -> Sizing:
    return _on_vllm(checkpoint, options) if engine == "vllm" else _on_transformers(checkpoint, options)


def _on_transformers(checkpoint: Checkpoint, options: Options) -> Sizing:
    placement = place(checkpoint, options)
    needs, device = placement.footprint, placement.device
    devices = torch.cuda.device_count() if options.device_map and device.type == "cuda" else 1
    held = placement.weights_held // devices
    working = needs.batch_tokens(placement.budget - held, device) * needs.work_per_token
    return Sizing(
        engine="transformers",
        device=str(device),
        devices=devices,
        streamed=placement.streamed,
        weights_bytes=needs.weights,
        memory_bytes=held + max(needs.least_room(device), min(working, placement.budget - held)),
        available_bytes=placement.budget,
        active_parameters=needs.active_parameters,
        notes=[note for note in (placement.fallback, checkpoint.unpacking_note) if note],
    )


def _on_vllm(checkpoint: Checkpoint, options: Options) -> Sizing:
    """vLLM keeps quantized weights packed, and splits them evenly between its workers."""
    needs, (device, _) = footprint(checkpoint.outline, checkpoint.routers), choose_device(None)
    devices = options.tensor_parallel * options.pipeline_parallel
    weights = needs.weights
    if checkpoint.scheme:
        weights = checkpoint.stored_bytes() or weights - _saved_by_packing(checkpoint)
    gpus = 0 if device == CPU else torch.cuda.device_count()
    available, notes = None, []
    if gpus >= devices:
        share = float(str(options.vllm.get("gpu_memory_utilization", VLLM_SHARE)))
        available = min(int(share * torch.cuda.mem_get_info(device)[1]), free_memory(device))
    else:
        notes.append(f"The run takes {devices} GPU(s) and this machine has {gpus}, so their memory was not checked.")
    return Sizing(
        engine="vllm",
        device=str(device),
        devices=devices,
        streamed=False,
        weights_bytes=weights,
        memory_bytes=weights // devices + needs.least_room(torch.device("cuda")),
        available_bytes=available,
        active_parameters=needs.active_parameters,
        notes=notes,
    )


def _saved_by_packing(checkpoint: Checkpoint) -> int:
    """An estimate from the configuration alone."""
    assert checkpoint.scheme
    routers = checkpoint.routers
    experts = {module for site in routers.sites for module in site.experts}
    saved = 0.0
    for path, module in routers.layers.named_modules(prefix=routers.layers_path):
        is_expert = module in experts or path.endswith(".experts")
        if not (is_expert or isinstance(module, nn.Linear)) or is_other_modality(path):
            continue
        if bits := checkpoint.scheme.bits(f"{path}.0.down_proj" if is_expert else path, is_expert):
            matrices = (weight for name, weight in module.named_parameters() if "bias" not in name)
            saved += sum(weight.nbytes - weight.numel() * bits / 8 for weight in matrices)
    return int(saved)
