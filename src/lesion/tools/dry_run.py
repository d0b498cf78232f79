"""What a study would cost, from the model's configuration alone. It lays out the plan as the run will."""

import time
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import torch

from lesion.audit.design import Families, PassSize, design
from lesion.audit.given import given_families
from lesion.audit.inputs import SURVEY_ITEMS, open_checkpoint
from lesion.audit.plan import Part, plan
from lesion.audit.probe import can_take_gradients
from lesion.audit.registration import choose
from lesion.audit.searching import domains_searched, price
from lesion.core.errors import LesionError
from lesion.core.experts import ExpertSet, Layout, size_of
from lesion.core.hashing import generator
from lesion.core.requests import Floats
from lesion.discovery.causal import check_price
from lesion.engines.checkpoint import Checkpoint
from lesion.engines.hf.fast import cpu
from lesion.engines.protocol import Options
from lesion.engines.sizing import Sizing, size_up
from lesion.families import screen
from lesion.families.atlas import Atlas
from lesion.families.methods import METHODS
from lesion.followups import trace
from lesion.items.pools import cannot_run, read_pools, wanted_items
from lesion.items.preview import preview
from lesion.items.sampling import Sample, draw_samples
from lesion.metrics.cases import Recipe
from lesion.metrics.registry import unit_of
from lesion.records.answers import Estimate, Work
from lesion.records.registration import Survey
from lesion.study.hub import check_names
from lesion.study.schema import Study
from lesion.study.section import ATLAS

EFFICIENCY = 0.65
"""The share of the device's matrix rate that scoring reaches."""
DECODING_COST = 4
"""A generated token, in scored tokens: a rough figure."""
GRADIENT_COST = 8
"""A token of the causal estimate, likewise."""
SHOWN_CHARACTERS = 300


@dataclass(frozen=True)
class Items:
    lengths: list[int]
    new_tokens: int
    accuracy: bool


Sizes = Mapping[tuple[str, str], Items]


def estimate(study: Study, options: Options) -> Estimate:
    """Local files are read and tokenized. For Hub data sets, and without a tokenizer, the sizes are upper bounds."""
    pools = read_pools(study, include=lambda source: source.path is not None, to_run=False)
    unchecked = check_names(study)
    checkpoint, samples = open_checkpoint(study), {}
    layout, sizing = checkpoint.routers.layout, size_up(study.engine, checkpoint, options)
    if study.engine != "vllm" and checkpoint.stored_bytes() is not None:
        _ = checkpoint.inventory  # refuses unused and missing tensors
    tokenizer = None
    with suppress(LesionError):
        tokenizer = checkpoint.tokenizer
    if tokenizer:
        samples = draw_samples(study, pools, tokenizer, checkpoint.context_length)
    keys = [(name, axis) for name in study.corpora for axis in study.axes_of(name)]
    sizes = {key: _items(study, *key, samples.get(key)) for key in keys}
    given = given_families(study, layout).families
    parts = _plan(study, layout, given, sizes)
    work = {name: _work(study, name, parts, sizes) for name in study.corpora}
    gradients = can_take_gradients(study.engine, checkpoint, options) and not sizing.streamed
    stages = _further_work(study, layout, parts, sizes, list(given), gradients)
    further = {stage: cost for stage, cost in stages if cost}
    repeats = 1 + len(study.seeds)
    passes = repeats * (sum(each.token_passes for each in work.values()) + sum(further.values()))
    generated = repeats * sum(each.generated for each in work.values())
    device = torch.device(sizing.device if sizing.available_bytes is not None else "cpu")
    rate = EFFICIENCY * sizing.devices * matrix_rate(device, checkpoint.dtype) / (2 * sizing.active_parameters)
    timed = sizing.available_bytes is not None
    return Estimate(
        model=study.model,
        layers=len(layout.layers),
        experts=layout.experts,
        active=layout.active,
        work=work,
        further_work=further,
        seeds=repeats,
        token_passes=passes,
        upper_bound=len(samples) < len(keys),
        **sizing.model_dump(include={"device", "streamed", "weights_bytes", "memory_bytes", "available_bytes"}),
        tokens_per_second=rate if timed else None,
        seconds=(passes + (DECODING_COST - 1) * generated) / rate if timed else None,
        generates=generated > 0,
        notes=[*_notes(study, sizing, generated > 0), *cannot_run(study), *unchecked],
        examples=list(_examples(checkpoint, samples)),
    )


def _items(study: Study, name: str, axis: str, sample: Sample | None) -> Items:
    recipe = Recipe.of(study.corpora[name], axis)
    at_most = [recipe.max_tokens + recipe.max_new_tokens] * wanted_items(study, name, axis)
    lengths = [case.length for case in sample.cases] if sample else at_most
    return Items(lengths, recipe.max_new_tokens, unit_of(recipe.metric) == "accuracy")


def _plan(study: Study, layout: Layout, given: Mapping[str, ExpertSet], sizes: Sizes) -> list[Part]:
    """On a made-up atlas, which gives families of the right shapes."""
    axes = study.axes_of(ATLAS) if study.atlas else list(dict.fromkeys(axis for _, axis in sizes))
    values = 1 + generator("dry run").random((len(axes), len(layout.layers), layout.experts))
    measures: dict[str, Floats] = {method.needs: values for method in METHODS.values()}
    atlas, selector = Atlas(axes, layout, np.arange(len(axes)), measures), study.selector({})
    families = _searched(study, layout, given) if study.searches else choose(study, atlas, Survey(), given)
    of_pass = {name: [sizes[name, axis] for axis in study.axes_of(name)] for name in study.passes}
    pass_sizes = {
        name: PassSize(min(len(each.lengths) for each in items), any(each.accuracy for each in items))
        for name, items in of_pass.items()
    }
    return plan(study, design(study, atlas, selector, families, pass_sizes))


def _searched(study: Study, layout: Layout, given: Mapping[str, ExpertSet]) -> Families:
    """Stand-ins, each with a null of its own as a shape of its own has. Discovery gets one for each domain."""
    targets = {axes[0]: axes[:1] for axes in domains_searched(study).values()} if study.discovers else study.targets
    tested = {name: given.get(name) or {layout.layers[0]: [0]} for name in targets}
    shuffled = {name: each for name, each in tested.items() if study.controls.shuffled and name not in given}
    return Families(targets, tested, shuffled)


def _work(study: Study, name: str, parts: list[Part], sizes: Sizes) -> Work:
    axes = study.axes_of(name)
    items = sum(len(sizes[name, axis].lengths) for axis in axes)
    if name == ATLAS:
        tokens = sum(sum(sizes[name, axis].lengths) for axis in axes)
        return Work(axes=len(axes), items=items, conditions=1, token_passes=tokens)
    conditions: Counter[str] = Counter()
    passes = generated = 0
    for comparison in (part.comparison for part in parts if part.comparison.pass_name == name):
        conditions.update(dict.fromkeys(comparison.axes, 1 + len(comparison.conditions)))
        for fold in range(comparison.folds):
            count = len(comparison.conditions_on(fold))
            for each in (sizes[name, axis] for axis in comparison.axes):
                lengths = each.lengths[fold :: comparison.folds]
                passes += count * sum(lengths)
                generated += count * len(lengths) * each.new_tokens
    most = max(conditions.values(), default=0)
    return Work(axes=len(axes), items=items, conditions=most, token_passes=passes, generated=generated)


def _further_work(
    study: Study, layout: Layout, parts: list[Part], sizes: Sizes, given: list[str], gradients: bool
) -> Iterator[tuple[str, int]]:
    if study.atlas:
        atlas = [sizes[ATLAS, axis].lengths for axis in study.axes_of(ATLAS)]
    else:
        atlas = list({axis: each.lengths[:SURVEY_ITEMS] for (_, axis), each in reversed(list(sizes.items()))}.values())
        yield "routing map", sum(map(sum, atlas))
    if study.controls.critical_screen:
        candidates = min(screen.MOST_CANDIDATES, len(layout.layers) * layout.experts)
        yield "critical screen", (1 + candidates) * sum(sum(lengths[: screen.ITEMS]) for lengths in atlas)
    if METHODS[study.families.method].needs == "effect":
        exact = study.families.estimate == "exact"
        passes = len(layout.layers) * layout.experts if exact else GRADIENT_COST + study.families.checked_experts
        yield "causal atlas", (1 + passes) * sum(map(sum, atlas))
        if not exact:
            selector, axes = study.selector({}), len(atlas)
            members = len(study.tested) * selector.size_in(layout) * len(selector.layers_in(layout))
            yield "checking its members", check_price(members, axes, sum(map(sum, atlas)) / sum(map(len, atlas)))
    if study.atlas:
        searching = price(study, given, dict(zip(study.axes_of(ATLAS), atlas, strict=True)), gradients)
        yield "search", searching
        yield "search on shuffled labels", searching if study.controls.shuffled else 0
    traced = [
        (2 + len(each.experts) + size_of(each.experts) // len(each.experts)) * sum(items.lengths[: trace.ITEMS])
        for part in parts
        for each in (part.comparison.conditions[draws[0]] for draws in part.comparison.draws_of.values())
        for items in (sizes[part.comparison.pass_name, axis] for axis in part.comparison.axes)
        if not (part.null or items.accuracy)
    ]
    yield "outlier tracing", trace.MOST_DRAWS * max(traced, default=0)


def _notes(study: Study, sizing: Sizing, generates: bool) -> Iterator[str]:
    if study.discovers:
        yield "The passes are priced for one family in each domain. Each further one that is found costs as much again."
    yield from sizing.notes
    if not sizing.fits:
        yield "It cannot run like this: it needs more memory than there is."
    if sizing.streamed and generates:
        yield "It cannot run like this: a streamed model cannot generate."


def _examples(checkpoint: Checkpoint, samples: Mapping[tuple[str, str], Sample]) -> Iterator[str]:
    for (name, axis), sample in samples.items():
        shown = preview(sample.cases[0], checkpoint.tokenizer)
        text = "".join(f"⟦{_ends(part.text)}⟧" if part.scored else _ends(part.text) for part in shown.parts)
        how = "to be continued" if shown.generated else "scored between ⟦ and ⟧"
        yield f"{name}, {axis}. {sample.summary.read_as} Item {shown.item}, {how}:\n{text}"


def _ends(text: str) -> str:
    half = SHOWN_CHARACTERS // 2
    return text if len(text) <= SHOWN_CHARACTERS else f"{text[:half]} … {text[-half:]}"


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
