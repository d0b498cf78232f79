"""How much a model needs, how much there is, and what batches follow."""

import os
from dataclasses import dataclass
from typing import Any

import psutil
import torch
from torch import nn

from lesion.routing.sites import Routers, is_other_modality

LARGEST_BATCH = {"cuda": 65536, "cpu": 3072}
SMALLEST_BATCH = 256
LOSS_BYTES = {"cuda": 2**29, "cpu": 2**26}
MOST_DECODE_TOKENS = {"cuda": 2**21, "cpu": 2**16}


@dataclass(frozen=True)
class Footprint:
    """In bytes, except for `active_parameters`."""

    weights: int
    largest_layer: int
    outside_layers: int
    work_per_token: int
    state_per_token: int
    cache_per_token: int
    active_parameters: int

    def streamed(self, device: torch.device) -> int:
        # The next layer waits in host memory, which on a processor is the same memory.
        return self.outside_layers + self.largest_layer * (2 if device.type == "cpu" else 1)

    def least_room(self, device: torch.device) -> int:
        return LOSS_BYTES[kind(device)] + 2 * SMALLEST_BATCH * self.work_per_token

    def batch_tokens(self, room: int, device: torch.device) -> int:
        tokens = LARGEST_BATCH[kind(device)]
        while tokens >= 2 * SMALLEST_BATCH and tokens * self.work_per_token > 0.6 * (room - LOSS_BYTES[kind(device)]):
            tokens //= 2
        return tokens

    def decode_tokens(self, room: int, device: torch.device) -> int:
        return int(min(MOST_DECODE_TOKENS[kind(device)], max(SMALLEST_BATCH, 0.5 * room // self.cache_per_token)))

    def state_room(self, room: int, tokens: int, device: torch.device) -> int:
        """What is left for hidden states while a batch of this size is in work."""
        return max(0, room - LOSS_BYTES[kind(device)] - tokens * self.work_per_token)


def kind(device: torch.device) -> str:
    return "cuda" if device.type == "cuda" else "cpu"


def footprint(model: Any, routers: Routers) -> Footprint:
    layout, embedding = routers.layout, model.get_input_embeddings().weight
    size, hidden = embedding.element_size(), embedding.shape[1]
    layers = [sum(weight.nbytes for weight in layer.parameters()) for layer in routers.layers]
    # A model built without weights has not tied its output layer yet, and would count it twice.
    untied = model.get_output_embeddings().weight is not embedding
    tied = embedding.nbytes * (untied and getattr(model.config, "tie_word_embeddings", False))
    text = sum(weight.nbytes for name, weight in model.named_parameters() if not is_other_modality(name)) - tied
    routed = [sum(w.numel() for module in site.experts for w in module.parameters()) for site in routers.sites]
    expert_width = routed[0] // (3 * layout.experts * hidden)
    linears = [(name, module) for name, module in routers.layers.named_modules() if isinstance(module, nn.Linear)]
    widest = max((module.out_features for _, module in linears), default=hidden)
    cached = sum(module.out_features for name, module in linears if name.endswith(("k_proj", "v_proj", "kv_b_proj")))
    in_layers = sum(weight.numel() for weight in routers.layers.parameters())
    return Footprint(
        weights=sum(weight.nbytes for weight in model.parameters()) - tied,
        largest_layer=max(layers),
        outside_layers=text - sum(layers),
        work_per_token=size * (layout.active * (2 * hidden + expert_width) + 8 * hidden + 3 * widest),
        state_per_token=size * hidden,
        cache_per_token=size * (cached or 2 * hidden * len(layers)),
        active_parameters=in_layers
        - sum(routed) * (layout.experts - layout.active) // layout.experts
        + embedding.numel(),
    )


def free_memory(device: torch.device) -> int:
    if device.type != "cuda":
        return int(0.85 * psutil.virtual_memory().available / int(os.environ.get("LOCAL_WORLD_SIZE", "1")))
    free, total = torch.cuda.mem_get_info(device)
    allowed = min(free + torch.cuda.memory_reserved(device), total * torch.cuda.get_per_process_memory_fraction(device))
    return int(0.92 * (allowed - torch.cuda.memory_allocated(device)))
