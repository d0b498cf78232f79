"""All that decides an engine's answer besides the request. Studies share answers only where all of it agrees."""

import hashlib
import inspect
import os
import platform
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import cached_property
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import torch

import lesion
from lesion.core.conditions import BASELINE
from lesion.core.hashing import digest
from lesion.core.requests import Span
from lesion.engines.checkpoint import Checkpoint
from lesion.engines.hf import attribution
from lesion.engines.hf.engine import TransformersEngine
from lesion.engines.protocol import Job
from lesion.records.run import Model

PACKAGES = (
    *("torch", "transformers", "triton", "numpy", "accelerate", "tokenizers", "compressed-tensors"),
    *("fla-core", "causal-conv1d", "mamba-ssm", "kernels", "nvidia-cublas", "nvidia-cublas-cu12"),
)
VARIABLES = ("MKL_", "ONEDNN_", "DNNL_", "OPENBLAS_", "ATEN_", "CUBLAS", "CUDNN_", "NVIDIA_TF32", "FLA_", "TORCH_BLAS")
"""How the variables begin that choose a library's kernels."""
OWN_CODE = ("core", "routing", "engines", "execution")
TRIAL_TOKENS = 24


@dataclass
class Fingerprint:
    engine: TransformersEngine
    checkpoint: Checkpoint
    model: Model

    def __call__(self, method: str) -> str:
        """Scoring is given its batches. The other methods cut their own."""
        if method == "score":
            return self._common
        if method == "attribute":
            return digest([self._common, attribution.batch_budget(self.engine.runner, self.engine.room)])
        return digest([self._common, self.engine.setup.batch_tokens, self._decoder if method == "generate" else None])

    @cached_property
    def _common(self) -> str:
        runner = self.engine.runner
        own = [path for part in OWN_CODE for path in sorted(Path(lesion.__file__).parent.glob(f"{part}/**/*.py"))]
        return digest(
            {
                "model": [self.model.as_json(), self.checkpoint.quantization_config],
                "path": [self.engine.setup.path, asdict(runner.mode), str(getattr(runner.model, "hf_device_map", ""))],
                # A version number says nothing of a working copy, nor of a model's code that was edited in place.
                "code": _contents([*own, Path(inspect.getfile(type(runner.model)))]),
                "versions": [lesion.__version__, _versions(), torch.__config__.show()],
                "devices": _devices({runner.device, *(weight.device for weight in runner.model.parameters())}),
                "settings": _settings(),
                "trial": self._trial(),
            }
        )

    @cached_property
    def _decoder(self) -> str:
        tokenizer = self.engine.tokenizer
        rules = tokenizer.backend_tokenizer.to_str() if hasattr(tokenizer, "backend_tokenizer") else None
        return digest([type(tokenizer).__name__, rules or tokenizer.get_vocab(), sorted(tokenizer.all_special_ids)])

    def _trial(self) -> str | None:
        """The very bits of one fixed text's scores, for whatever the lists miss, such as a patch to the model.

        A streamed model would have to read all its weights once more.
        """
        if self.engine.streamed:
            return None
        text = Span(tuple(token % self.checkpoint.vocabulary for token in range(100, 100 + TRIAL_TOKENS)))
        (scores,) = self.engine.score([Job([text], [BASELINE])], lambda _: None)
        return scores.tobytes().hex()


def _contents(files: Iterable[Path]) -> list[str]:
    return [hashlib.sha256(file.read_bytes()).hexdigest() for file in files]


def _versions() -> dict[str, str]:
    found = {}
    for name in PACKAGES:
        with suppress(PackageNotFoundError):
            found[name] = version(name)
    return found


def _devices(used: set[torch.device]) -> list[object]:
    """Their kind, and not which one of it."""
    if gpus := [torch.cuda.get_device_properties(device) for device in used if device.type == "cuda"]:
        return [*sorted((gpu.name, gpu.multi_processor_count) for gpu in gpus), platform.machine()]
    return [platform.system(), dict(torch.cpu.get_capabilities()), torch.get_num_threads()]


def _settings() -> list[object]:
    cuda = torch.backends.cuda
    mkldnn: Any = torch.backends.mkldnn  # its stub lacks `matmul`
    return [
        {name: value for name, value in os.environ.items() if name.startswith(VARIABLES)},
        [cuda.matmul.fp32_precision, mkldnn.matmul.fp32_precision, mkldnn.enabled],
        [cuda.matmul.allow_bf16_reduced_precision_reduction, cuda.matmul.allow_fp16_reduced_precision_reduction],
        [cuda.flash_sdp_enabled(), cuda.mem_efficient_sdp_enabled(), cuda.cudnn_sdp_enabled()],
        torch.are_deterministic_algorithms_enabled(),
        [str(torch.get_autocast_dtype(kind)) for kind in ("cpu", "cuda") if torch.is_autocast_enabled(kind)],
    ]
