"""Attention over texts laid end to end, registered with transformers as an attention implementation."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from lesion.engines.hf.batch import Packing
from lesion.engines.hf.fast import cpu
from lesion.engines.hf.patching import patched

NAME = "lesion_packed"
HARMLESS = {"position_ids", "cache_position", "sliding_window", "dropout", "is_causal", "use_cache", "input_ids"}
_current: ContextVar[Packing] = ContextVar("packing")


@dataclass(frozen=True)
class Reach:
    """Stands in for the attention mask, so that each layer gets the window that the model meant for it."""

    packing: Packing
    window: int | None


def _reach(*, mask_function: Any, local_size: int | None = None, **_: Any) -> Reach:
    # The self-test's texts are shorter than a real window, so the model's rule is tried at a far position.
    far = torch.tensor(2 * (local_size or 8) + 1)
    keys, zero = torch.arange(int(far) + 2), torch.tensor(0)
    if not torch.equal(mask_function(zero, zero, far, keys), (keys <= far) & (keys > far - (local_size or far + 1))):
        raise NotImplementedError("its mask is not a plain causal window")
    return Reach(_current.get(), local_size)


def _attend(
    _: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    scaling: float | None = None,
    **extra: Any,
) -> tuple[Tensor, None]:
    """[1, heads, tokens, size] in, [1, tokens, heads, size] out."""
    unknown = [
        name for name, given in extra.items() if name not in HARMLESS and given is not None and given is not False
    ]
    if unknown or not isinstance(attention_mask, Reach):
        raise NotImplementedError(f"attention takes {', '.join(unknown) or 'a mask of its own'}")
    packing, window = attention_mask.packing, attention_mask.window
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    if query.is_cuda:
        from lesion.engines.kernels.attention import packed_attention

        return packed_attention(query[0], key[0], value[0], packing.first, window, scale)[None], None
    outputs = []
    for q, k, v in zip(*(cpu.wide(x).split(packing.lengths, 2) for x in (query, key, value)), strict=True):
        length = q.shape[2]
        band = (
            torch.ones(length, length, dtype=torch.bool).tril().triu(1 - window) if window and length > window else None
        )
        attended = F.scaled_dot_product_attention(q, k, v, band, is_causal=band is None, scale=scale, enable_gqa=True)
        outputs.append(attended.transpose(1, 2))
    return torch.cat(outputs, 1).to(query.dtype), None


AttentionInterface.register(NAME, _attend)
AttentionMaskInterface.register(NAME, _reach)


@contextmanager
def packed_attention_for(backbone: Any) -> Iterator[None]:
    configs = {id(module.config): module.config for module in backbone.modules() if hasattr(module, "config")}
    with ExitStack() as patches:
        for config in configs.values():
            patches.enter_context(patched(config, "_attn_implementation_internal", NAME))
        yield


@contextmanager
def laid_out_as(packing: Packing | None) -> Iterator[None]:
    token = _current.set(packing) if packing else None
    try:
        yield
    finally:
        if token:
            _current.reset(token)
