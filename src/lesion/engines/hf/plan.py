"""How a model will be run. The self-test decides it once, and nothing changes it afterwards."""

from dataclasses import dataclass

from lesion.engines.hf.head import LogitTransform


@dataclass(frozen=True)
class ExecutionMode:
    packed: bool = False
    """Texts lie end to end in one row, with no padding."""
    fused: bool = False
    """Faster stand-ins replace the parts of the model that they are known to match."""
    layerwise: bool = False
    """Layers are called one by one, so that conditions can share them."""
    replayed: bool = False
    """On small batches, a layer is recorded once as a CUDA graph. This changes no score."""


@dataclass(frozen=True)
class Plan:
    mode: ExecutionMode
    transform: LogitTransform
    token_noise: float = 0.0
    notes: tuple[str, ...] = ()
