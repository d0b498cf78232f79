"""What a study would cost, from the model's configuration alone."""

import time
from collections import Counter
from typing import Any

import torch

from lesion.audit.inputs import check_families, open_checkpoint
from lesion.core.errors import LesionError
from lesion.engines.hf.fast import cpu
from lesion.engines.hf.opening import place
from lesion.engines.protocol import Options
from lesion.items.sampling import draw_samples, read_pools, wanted_items
from lesion.metrics.cases import Recipe
from lesion.study.schema import Study
from lesion.study.section import ATLAS

EFFICIENCY = 0.65
"""The share of the device's matrix rate that scoring reaches."""
DECODING_COST = 4
"""A generated token, in scored tokens: a rough figure."""


def estimate(study: Study, options: Options) -> dict[str, Any]:
    """Local files are read and tokenized. For Hub data sets, and without a tokenizer, the sizes are upper bounds."""
    pools = read_pools(study, include=lambda source: source.path is not None)
    checkpoint = open_checkpoint(study)
    check_families(study, checkpoint)
    try:
        tokenizer = checkpoint.tokenizer
    except LesionError:
        tokenizer = None
    samples = draw_samples(study, pools, tokenizer, checkpoint.context_length) if tokenizer else {}
    layout, work = checkpoint.routers.layout, {}
    for name, corpus in study.corpora.items():
        row: Counter[str] = Counter()
        for axis in study.axes_of(name):
            recipe, sample = Recipe.of(corpus, axis), samples.get((name, axis))
            items = len(sample.cases) if sample else wanted_items(study, name, axis)
            tokens = sample.summary.tokens if sample else items * (recipe.max_tokens + recipe.max_new_tokens)
            conditions = _conditions(study, name, axis, len(layout.layers) * layout.experts)
            row.update(
                axes=1,
                items=items,
                token_passes=tokens * conditions,
                generated=items * recipe.max_new_tokens * conditions,
            )
            row["conditions"] = max(conditions, row["conditions"])
        work[name] = dict(row)
    repeats, placement = 1 + len(study.seeds), place(checkpoint, options)
    passes, generated = (repeats * sum(each[key] for each in work.values()) for key in ("token_passes", "generated"))
    rate = EFFICIENCY * matrix_rate(placement.device, checkpoint.dtype) / (2 * placement.footprint.active_parameters)
    needs, device = placement.footprint, placement.device
    working = needs.batch_tokens(placement.budget - placement.weights_held, device) * needs.work_per_token
    return {
        "model": study.model,
        "layers": len(layout.layers),
        "experts": layout.experts,
        "active": layout.active,
        "work": work,
        "seeds": repeats,
        "token_passes": passes,
        "upper_bound": len(samples) < sum(len(study.axes_of(name)) for name in study.corpora),
        "device": str(device),
        "streamed": placement.streamed,
        "weights_bytes": needs.weights,
        "memory_bytes": placement.weights_held + needs.least_room(device) + working,
        "available_bytes": placement.budget,
        "tokens_per_second": rate,
        "seconds": (passes + (DECODING_COST - 1) * generated) / rate,
        "generates": generated > 0,
    }


def _conditions(study: Study, name: str, axis: str, all_experts: int) -> int:
    """How many times each of the axis's items is run."""
    controls, families = study.controls, study.families
    if name == ATLAS:
        causal = all_experts // 2 if families.estimate == "exact" else 8 + families.checked_experts // 2
        return 1 + controls.critical_screen + causal * (families.method == "causal")
    rivals = [
        each
        for each in study.tested
        if controls.all_axes or (each in study.domain_of(axis) and each in study.axes_of(name))
    ]
    shuffled, load_matched = (
        name in study.passes_with(control) for control in (controls.shuffled, controls.load_matched)
    )
    own = (1 + controls.load_matched_draws) * (load_matched and axis in study.tested)
    return (1 + controls.random_draws + len(rivals) * (1 + shuffled) + own) * bool(rivals)


@torch.no_grad()
def matrix_rate(device: torch.device, dtype: torch.dtype, seconds: float = 0.3) -> float:
    """Sustained floating-point operations a second."""
    size = 8192 if device.type == "cuda" else 1024
    left, right = cpu.wide(torch.randn(2, size, size, device=device).to(dtype))
    float(cpu.linear(left, right)[0, 0])
    began, products = time.perf_counter(), 0
    while time.perf_counter() - began < seconds:
        for _ in range(8):
            product = cpu.linear(left, right)
        float(product[0, 0])  # waits for the device
        products += 8
    return 2 * size**3 * products / (time.perf_counter() - began)
