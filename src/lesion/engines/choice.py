"""Open the engine that a study asks for, and refuse early what it cannot do."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from importlib.util import find_spec
from typing import Any

from lesion.core.errors import LesionError
from lesion.engines.checkpoint import Checkpoint
from lesion.engines.hf import attribution
from lesion.engines.hf.engine import TransformersEngine
from lesion.engines.hf.opening import open_model, place, require_room
from lesion.engines.protocol import Engine, Options


@dataclass(frozen=True)
class Needs:
    token_passes: float
    longest: int
    generation: bool = False
    gradients: bool = False
    expert_outputs: bool = False
    injection: bool = False


def require_capable(name: str, checkpoint: Checkpoint, options: Options, needs: Needs, ranks: int = 1) -> None:
    if needs.expert_outputs and (name == "vllm" or checkpoint.routers.sites[0].handover != "indices"):
        raise LesionError(
            "Method `reap` needs single experts' outputs, which this model or engine hides. Use another method."
        )
    if needs.gradients:
        attribution.require_support(checkpoint.routers)
    if name == "vllm":
        _require_vllm(options, needs, ranks)
        return
    if options.tensor_parallel > 1 or options.pipeline_parallel > 1 or options.expert_parallel or options.vllm:
        raise LesionError(
            'The parallel options are vLLM\'s. Set engine = "vllm" in the study, or use --device-map or torchrun.'
        )
    if options.device_map and (options.memory or ranks > 1):
        raise LesionError("--device-map gives one process all the devices. Use it without --memory and torchrun.")
    placement = place(checkpoint, options)
    require_room(checkpoint, placement, options)
    if placement.streamed and (needs.generation or needs.gradients):
        work = "generate text" if needs.generation else "take gradients"
        fix = "score likelihoods only" if needs.generation else 'set `estimate = "exact"` in [families]'
        raise LesionError(
            f"The model does not fit in memory, and a streamed model cannot {work}. Use --device-map, or {fix}."
        )


def _require_vllm(options: Options, needs: Needs, ranks: int) -> None:
    refusals = {
        "is not installed. Install lesion with its `vllm` extra": not find_spec("vllm"),
        'takes no gradients. Set `estimate = "exact"` in [families]': needs.gradients,
        "cannot force experts on exactly. Inject in a run on the transformers engine": needs.injection,
        "starts its own workers. Run without torchrun, and pass --tensor-parallel": ranks > 1,
        "places the weights itself. Leave out --memory, --device and --device-map": any(
            (options.memory, options.device, options.device_map)
        ),
    }
    for refusal, applies in refusals.items():
        if applies:
            raise LesionError(f"The vllm engine {refusal}.")


def open_engine(
    name: str, checkpoint: Checkpoint, options: Options, needs: Needs, sample: Sequence[Sequence[int]]
) -> Engine:
    if name == "vllm":
        from lesion.engines.vllm.engine import VllmEngine

        return VllmEngine(checkpoint, options, needs.longest, sample)
    return open_transformers(checkpoint, options, needs.token_passes, sample, checkpoint.tokenizer)


def open_transformers(
    checkpoint: Checkpoint,
    options: Options,
    token_passes: float,
    sample: Sequence[Sequence[int]],
    tokenizer: Any = None,
) -> TransformersEngine:
    placement = place(checkpoint, options)
    require_room(checkpoint, placement, options)
    model = open_model(checkpoint, placement, options)
    engine = TransformersEngine(model, sample, token_passes, tokenizer, options.memory)
    notes = [note for note in (placement.fallback, checkpoint.unpacking_note) if note]
    path = engine.setup.path
    if checkpoint.scheme and checkpoint.scheme.method in ("compressed-tensors", "modelopt"):
        path += ", unpacked"  # transformers reads these otherwise, and its scores must not be mixed with ours
    engine.setup = replace(engine.setup, path=path, notes=[*notes, *engine.setup.notes])
    return engine
