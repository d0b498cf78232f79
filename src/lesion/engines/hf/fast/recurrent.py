"""Keep packed texts apart in linear-attention, state-space and convolution layers.

On a GPU, kernels that know where each text begins replace the layer's convolution and scan. Any other such layer is
given the texts as padded rows of like length, while the rest of the model stays packed.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.activations import ACT2FN

from lesion.core.patching import patched
from lesion.engines.hf.batch import current_packing
from lesion.engines.hf.fast.copying import contiguous
from lesion.engines.hf.stock import Patch, is_stock, sources_of


class Recurrent:
    def __init__(self, layers: nn.Module, device: torch.device) -> None:
        self.mixers = [module for module in layers.modules() if _is_mixer(module)]
        self.patches: list[Patch] = []
        self.has_library = self.lacks_library = False
        """Whether flash-linear-attention runs the scans, and whether it would if it were installed."""
        for source in sources_of(self.mixers):
            mixers = [mixer for mixer in self.mixers if type(mixer).__module__ == source.__name__]
            scans = [name for name in SCANS if hasattr(source, name)]
            only_convolves = not any("A_log" in name for mixer in mixers for name, _ in mixer.named_parameters())
            covered = device.type == "cuda" and hasattr(source, "causal_conv1d_fn") and (scans or only_convolves)
            if covered and scans and not find_spec("fla"):
                self.lacks_library, covered = True, False
            if covered:
                self.has_library |= bool(scans)
                self.patches += [(source, name, SCANS[name]) for name in scans]
                self.patches.append((source, "causal_conv1d_fn", _convolve))
            else:
                self.patches += [(mixer, "forward", partial(_in_padded_rows, mixer.forward)) for mixer in mixers]
                if device.type == "cpu":
                    self.patches += [(source, name, partial(_in_short_chunks, getattr(source, name))) for name in scans]

    @contextmanager
    def applied(self, packed: bool) -> Iterator[None]:
        with ExitStack() as stack:
            for patch in [*(self.patches if packed else ()), *(_one_configuration_each() if self.has_library else ())]:
                stack.enter_context(patched(*patch))
            yield


def _is_mixer(module: nn.Module) -> bool:
    convolves = any(isinstance(child, nn.Conv1d) for child in module.children())
    return (convolves or "LightningAttention" in type(module).__name__) and is_stock(module)


def _in_padded_rows(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    packing = current_packing()

    def rows_of(given: Any, places: Tensor) -> Any:
        if isinstance(given, tuple):
            return tuple(rows_of(each, places) for each in given)
        by_token = isinstance(given, Tensor) and given.shape[:2] == (1, len(packing.first))
        return given[0][places] if by_token else given

    groups, back = packing.padded_rows
    outputs = [
        forward(*rows_of(args, places), **{name: rows_of(given, places) for name, given in kwargs.items()})
        for places in groups
    ]
    in_tuple = isinstance(outputs[0], tuple)
    packed = torch.cat([(output[0] if in_tuple else output).flatten(0, 1) for output in outputs])[back][None]
    return (packed, *[None] * (len(outputs[0]) - 1)) if in_tuple else packed


def _in_short_chunks(scan: Callable[..., Any], *args: Any, chunk_size: int = 64, **kwargs: Any) -> Any:
    """Any chunk size gives the same sums. A model's own suits GPU kernels, and in plain torch work grows with it."""
    return scan(*args, chunk_size=min(chunk_size, 32), **kwargs)


def _convolve(
    states: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    dilation: int = 1,
    **_: Any,
) -> Tensor:
    """[1, channels, tokens] in and out."""
    from lesion.engines.kernels.convolution import packed_convolution

    if dilation != 1 or len(states) != 1:
        raise NotImplementedError("its convolution is dilated")
    silu = activation in ("silu", "swish")
    output = packed_convolution(states[0].T, weight, bias, current_packing().first, silu).T[None]
    return output if silu or activation is None else ACT2FN[activation](output)


def _delta_rule(name: str, query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor, **options: Any) -> Any:
    import fla.ops

    packing, normalized = current_packing(), options.get("use_qk_l2norm_in_kernel", False)
    bounds = {"cu_seqlens": packing.bounds, "cu_seqlens_cpu": packing.host_bounds}
    query, key, value = map(contiguous, (query, key, value))
    return getattr(fla.ops, name)(query, key, value, g=g, beta=beta, use_qk_l2norm_in_kernel=normalized, **bounds)


def _state_space(
    states: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, chunk_size: int, D: Tensor | None = None,
    dt_bias: Tensor | None = None, dt_softplus: bool = False, dt_limit: tuple[float, float] = (0.0, torch.inf),
    return_final_states: bool = False, **_: Any,
) -> Any:  # fmt: skip
    """Mamba 2's scan is linear attention with one decay for each head: C are its queries, and B its keys."""
    from fla.ops import chunk_simple_gla

    packing, heads = current_packing(), states.shape[2]
    steps = dt.float() if dt_bias is None else dt.float() + dt_bias
    steps = (F.softplus(steps) if dt_softplus else steps).clamp(*dt_limit)  # [1, T, heads]
    queries, keys = (each.repeat_interleave(heads // each.shape[2], 2) for each in (C, B))
    output, _ = chunk_simple_gla(
        queries, keys, (states * steps[..., None]).to(states.dtype), g=steps * A, scale=1.0,
        cu_seqlens=packing.bounds, cu_seqlens_cpu=packing.host_bounds,
    )  # fmt: skip
    if D is not None:
        output = torch.addcmul(output, states, D[:, None].to(states.dtype))
    return (output, None) if return_final_states else output


SCANS: dict[str, Callable[..., Any]] = {
    "torch_chunk_gated_delta_rule": partial(_delta_rule, "chunk_gated_delta_rule"),
    "chunk_kimi_delta_attention": partial(_delta_rule, "chunk_kda"),
    "mamba2_chunk_scan": _state_space,
}


def _one_configuration_each() -> Iterator[Patch]:
    """The library would time each kernel's tilings: that takes a minute, and lets the clock decide the rounding."""
    import fla.ops  # noqa: F401
    from triton.runtime import Autotuner, KernelInterface

    for name, source in list(sys.modules.items()):
        for kernel in vars(source).values() if name.startswith("fla.") else ():
            while isinstance(kernel, KernelInterface) and not isinstance(kernel, Autotuner):
                kernel = getattr(kernel, "fn", None)
            if isinstance(kernel, Autotuner) and "bwd" not in kernel.base_fn.__name__:
                warps = 1 if "solve" in kernel.base_fn.__name__ else 4  # a triangular solve works on small blocks
                yield kernel, "configs", [min(kernel.configs, key=partial(_distance_from_usual, warps))]


def _distance_from_usual(warps: int, config: Any) -> tuple[int, int, int]:
    blocks = [size for size in config.kwargs.values() if isinstance(size, int)]
    return abs(config.num_warps - warps), sum(abs(size - 64) for size in blocks), abs(config.num_stages - 2)
