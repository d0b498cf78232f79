"""Swap a model's experts, norms and rotary embedding for faster ones, where they provably compute the same."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lesion.core.patching import patched
from lesion.engines.hf.fast import cpu, rotary
from lesion.engines.hf.fast.copying import with_wide_copies
from lesion.engines.hf.fast.indexing import indexer_patches
from lesion.engines.hf.fast.probing import experts_forms, gated_curve, norm_form
from lesion.engines.hf.fast.ranking import fast_ranking
from lesion.engines.hf.stock import Patch, is_stock, sources_of
from lesion.engines.kernels.forms import Curve, NormForm
from lesion.routing.sites import Routers, Site


class Fusion:
    def __init__(self, model: nn.Module, routers: Routers, device: torch.device) -> None:
        self.routers, self.on_gpu = routers, device.type == "cuda"
        self.patches: list[Patch] = []
        forward: Callable[..., Tensor] = cpu.experts_forward
        normalize: Callable[..., Tensor] = NormForm.__call__
        if self.on_gpu:
            from lesion.engines.kernels.experts import experts_forward as forward
            from lesion.engines.kernels.norm import normalize

            self.patches += [
                (module, "forward", partial(_gated_forward, module, curve))
                for module in routers.layers.modules()
                if "up_proj" in module._modules and (curve := gated_curve(module))
            ]
        else:
            self.patches += [
                (module, "forward", partial(cpu.linear_forward, module))
                for module in model.modules()
                if type(module) is nn.Linear and is_stock(module)
            ]
            self.patches += [
                (source, "causal_conv1d_fn", cpu.causal_convolution)
                for source in sources_of(routers.layers.modules())
                if hasattr(source, "causal_conv1d_fn") and source.__name__.startswith("transformers.")
            ]
        self.patches += [
            (module, "forward", partial(_norm_forward, normalize, module, form))
            for module in routers.backbone.modules()
            if "Norm" in type(module).__name__ and (self.on_gpu or hasattr(module, "weight"))
            if (form := norm_form(module))
        ]
        self.when_padded = list(indexer_patches(routers.layers))
        adapted = any(site.adapted for site in routers.sites)
        forms = "an adapter changes their weights" if adapted else experts_forms([s.experts[0] for s in routers.sites])
        self.gap = forms if isinstance(forms, str) else None
        """Why the experts take the library's path, if they do."""
        if not isinstance(forms, str):
            for site, each in zip(routers.sites, forms, strict=True):
                self.patches.append(_experts_patch(site, partial(forward, site.experts[0], each)))

    @contextmanager
    def applied(self, packed: bool) -> Iterator[None]:
        """What pays only on many tokens at once is left to packed batches."""
        with ExitStack() as stack:
            for patch in self.patches if packed else self.patches + self.when_padded:
                stack.enter_context(patched(*patch))
            if self.on_gpu and packed:
                stack.enter_context(fast_ranking(self.routers))
                for patch in (*_rotary_patches(self.routers.layers), *_copy_patches(self.routers.layers)):
                    stack.enter_context(patched(*patch))
            yield


def _norm_forward(normalize: Callable[..., Tensor], module: Any, form: NormForm, *args: Any, **kwargs: Any) -> Tensor:
    hidden, *gates = (*args, *kwargs.values())
    weight = getattr(module, "weight", None)
    # Which type comes out of a mixed product is the model's to say.
    mixed = weight is not None and weight.dtype != hidden.dtype
    if mixed or torch.is_grad_enabled() or any(gate is not None and gate.shape != hidden.shape for gate in gates):
        return type(module).forward(module, *args, **kwargs)
    return normalize(form, hidden, weight, *gates)


def _gated_forward(module: Any, curve: Curve, hidden: Tensor) -> Tensor:
    from lesion.engines.kernels.activation import gated

    return module.down_proj(gated(curve, module.gate_proj(hidden), module.up_proj(hidden)))


def _experts_patch(site: Site, forward: Callable[..., Tensor]) -> Patch:
    if site.handover == "dense":
        return site.block, "forward", partial(_sparse_block, site.block, forward)
    return site.experts[0], "forward", lambda *args, **kwargs: forward(*args, *kwargs.values())


def _sparse_block(block: Any, forward: Callable[..., Tensor], hidden: Tensor) -> tuple[Tensor, Tensor]:
    """Llama 4's block gives every token to every expert, scaled by its gate. A gate of 0 gives an output of 0."""
    hidden = hidden.flatten(0, -2)
    gates, logits = block.router(hidden)  # [T, E]
    weights, indices = gates.topk(block.top_k)
    rows = (hidden[:, None] * weights[..., None]).flatten(0, 1)  # [T x k, H]
    routed = forward(rows, indices.view(-1, 1), weights.new_ones(len(rows), 1))
    return block.shared_expert(hidden) + routed.view(len(hidden), block.top_k, -1).sum(1), logits


def _copy_patches(layers: nn.Module) -> Iterator[Patch]:
    for module in layers.modules():
        if "kv_b_proj" in module._modules and is_stock(module):
            yield module, "forward", partial(with_wide_copies, module.forward)


def _rotary_patches(layers: nn.Module) -> Iterator[Patch]:
    for source in sources_of(layers.modules()):
        for name in rotary.NAMES:
            if original := getattr(source, name, None):
                yield source, name, rotary.Rotary(original)
