"""Attention over texts laid end to end, registered with transformers as an attention implementation."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from lesion.core.patching import patched
from lesion.engines.hf.batch import Packing, current_packing
from lesion.engines.hf.fast import cpu

NAME = "lesion_packed"
HARMLESS = {"position_ids", "cache_position", "sliding_window", "dropout", "is_causal", "use_cache", "input_ids"}


@dataclass(frozen=True)
class Reach:
    """Stands in for the attention mask, so that each layer gets the window that the model meant for it."""

    packing: Packing
    rule: Any
    local_size: int | None

    @cached_property
    def earliest(self) -> Tensor:
        """[T]: the first key that each token sees. A model may ask for a mask that no layer uses, so this is lazy."""
        first, positions, size = self.packing.first, self.packing.positions, self.local_size
        # The self-test's texts are shorter than a real window, so the model's rule is tried at a far position.
        far = 2 * (size or 8) + 1
        keys, zero = torch.arange(far + 2, device=first.device), first.new_zeros((), dtype=torch.long)
        seen = self.rule(zero, zero, zero + far, keys).nonzero().flatten().tolist()
        if size is None and seen == list(range(far + 1)):
            return first
        if size and seen == list(range(far - size + 1, far + 1)):  # a sliding window
            return first + (positions - size + 1).clamp(min=0)
        if size and seen == list(range(far // size * size, far + 1)):  # chunks
            return first + positions // size * size
        raise NotImplementedError("its mask is not a plain causal window")

    @cached_property
    def typical_keys(self) -> float:
        """About how many keys a token sees."""
        lengths = np.array(self.packing.lengths)
        return float(np.average(np.minimum(lengths / 2, self.local_size or np.inf), weights=lengths))


def _reach(*, mask_function: Any, local_size: int | None = None, **_: Any) -> Reach:
    return Reach(current_packing(), mask_function, local_size)


def _attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    scaling: float | None = None,
    s_aux: Tensor | None = None,
    softcap: float | None = None,
    **extra: Any,
) -> tuple[Tensor, None]:
    """[1, heads, tokens, size] in, [1, tokens, heads, size] out. `s_aux` holds each head's sink."""
    unknown = [
        name for name, given in extra.items() if name not in HARMLESS and given is not None and given is not False
    ]
    if unknown or not isinstance(attention_mask, Reach):
        raise NotImplementedError(f"attention takes {', '.join(unknown) or 'a mask of its own'}")
    reach, scale = attention_mask, query.shape[-1] ** -0.5 if scaling is None else scaling
    if getattr(module, "_tuned_by_position", False) and max(reach.packing.lengths) >= module.floor_scale:
        steps = (reach.packing.positions + 1) // module.floor_scale
        query = (query * (1 + module.attn_scale * steps.float().log1p())[:, None]).to(query.dtype)
    if query.is_cuda:
        from lesion.engines.kernels.attention import packed_attention

        seen = reach.typical_keys
        return packed_attention(query[0], key[0], value[0], reach.earliest, seen, scale, s_aux, softcap)[None], None
    lengths = reach.packing.lengths
    queries, keys, values = (cpu.wide(states).split(lengths, 2) for states in (query, key, value))
    texts = zip(queries, keys, values, (reach.earliest - reach.packing.first).split(lengths), strict=True)
    outputs = [cpu.attend(q, k, v, earliest, scale, s_aux, softcap).transpose(1, 2) for q, k, v, earliest in texts]
    return torch.cat(outputs, 1).to(query.dtype), None


AttentionInterface.register(NAME, _attend)
AttentionMaskInterface.register(NAME, _reach)


@contextmanager
def packed_attention_for(backbone: Any) -> Iterator[None]:
    configs = {id(module.config): module.config for module in backbone.modules() if hasattr(module, "config")}
    with ExitStack() as patches:
        for config in configs.values():
            patches.enter_context(patched(config, "_attn_implementation_internal", NAME))
        for module in backbone.modules():
            # Llama 4 scales a query by its place in the row. It must be its place in the text.
            if vars(module).get("attn_temperature_tuning") and not module.use_rope:
                patches.enter_context(patched(module, "attn_temperature_tuning", False))
                patches.enter_context(patched(module, "_tuned_by_position", True))
        yield
