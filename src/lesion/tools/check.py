"""`lesion check`: is this checkpoint supported, and is its masking exact?"""

from contextlib import ExitStack
from dataclasses import asdict
from typing import Any

import torch

from lesion.engines.checkpoint import Checkpoint
from lesion.engines.hf.engine import TransformersEngine
from lesion.engines.hf.opening import open_model, place, require_room
from lesion.engines.protocol import Options
from lesion.routing.oracles import routing_kind, run_checks
from lesion.routing.sites import find_routers


def check_model(checkpoint: Checkpoint, options: Options) -> dict[str, Any]:
    layout, placement = checkpoint.routers.layout, place(checkpoint, options)
    require_room(checkpoint, placement, options)
    vocabulary = len(checkpoint.outline.get_input_embeddings().weight)
    ids = torch.randint(min(vocabulary, 5000), (2, 12), generator=torch.Generator().manual_seed(0))
    engine = TransformersEngine(
        open_model(checkpoint, placement, options), ids.tolist(), float("inf"), memory=options.memory
    )
    runner = engine.runner
    with ExitStack() as stack:
        stack.callback(engine.close)
        if placement.streamed:  # only one layer fits, so the first MoE layer stands for all
            stack.enter_context(runner.hold(layout.layers[0]))
            stack.enter_context(runner.stack.replaced(set(runner.running) - {layout.layers[0]}))
        routers, ids = find_routers(runner.model), ids.to(runner.device)
        kind, checks = routing_kind(runner.model, routers, ids), run_checks(runner.model, ids)
    return {
        "model": checkpoint.name,
        "architecture": checkpoint.config.model_type,
        "dtype": checkpoint.dtype_name,
        "quantization": checkpoint.quantization,
        "routing": kind,
        **asdict(layout),
        "layers_checked": list(routers.layout.layers),
        "checks": checks,
        "exact": all(checks.values()),
        "path": engine.setup.path,
        "notes": engine.setup.notes,
    }
