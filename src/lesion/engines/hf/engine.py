"""The engine protocol on a transformers model."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from lesion.core.attribution import Attribution
from lesion.core.batching import batches, like_lengths
from lesion.core.conditions import BASELINE, Condition
from lesion.core.errors import RunError
from lesion.core.requests import Completion, Floats, Prompt, Span, Traffic, in_span_order
from lesion.engines.hf import attribution, generation
from lesion.engines.hf.batch import Batch
from lesion.engines.hf.fast import cpu
from lesion.engines.hf.memory import footprint, free_memory
from lesion.engines.hf.plan import ExecutionMode, Plan
from lesion.engines.hf.runner import Runner, Task, device_of
from lesion.engines.hf.selftest import choose_plan
from lesion.engines.hf.streaming.model import StreamedModel
from lesion.engines.protocol import Advance, Job, Setup
from lesion.routing.outputs import output_sizes
from lesion.routing.sites import Site, find_routers
from lesion.routing.tally import Tally
from lesion.routing.wrappers import structure

WORTH_COMPILING = 1e14
"""Operations. A shorter job ends on the library's path in less time than the kernels take to load."""
GPU_BATCH_COST, CPU_EXPERT_COST = 1024, 16
"""About what one more batch costs, in tokens: a GPU's launches, and a processor's read of each expert's weights."""

_plans: WeakKeyDictionary[Any, dict[Any, Plan]] = WeakKeyDictionary()


@dataclass(frozen=True)
class Piece:
    """A job's batch, under some of its conditions."""

    job: Job
    spills: bool
    """Its hidden states wait in host memory between layers."""
    ends_job: bool


class TransformersEngine:
    def __init__(
        self,
        model: Any,
        sample: Sequence[Sequence[int]],
        token_passes: float,
        tokenizer: Any = None,
        memory: int | None = None,
    ) -> None:
        """`model` is loaded or streamed. `sample` gives texts for the self-test."""
        self.streamed = model if isinstance(model, StreamedModel) else None
        model, routers = (model.model, model.routers) if self.streamed else (model, find_routers(model))
        hold, device = self.streamed.hold if self.streamed else None, device_of(model)
        self.tokenizer, self.can_generate = tokenizer, not self.streamed
        self.footprint = footprint(model, routers)
        # A streamed model has its embeddings in memory already, and its layers still to come.
        held = self.footprint.streamed(device) if self.streamed else self.footprint.weights
        coming = held - self.footprint.outside_layers if self.streamed else 0
        self.room = min(free_memory(device) - coming, memory - held if memory else 2**62)

        if device.type == "cpu" and not (memory or self.streamed):
            cpu.keep_freed_memory()
        fast, notes = _can_go_fast(model, 2 * self.footprint.active_parameters * token_passes)
        known = _plans.setdefault(model, {})
        key = (device, model.get_input_embeddings().weight.dtype, fast, structure(model))
        if key not in known:
            known[key] = choose_plan(model, routers, hold, sample, fast)
        plan = known[key]
        self.runner = Runner(model, routers, plan, hold)
        notes += plan.notes
        if plan.mode.fused and (gap := self.runner.fusion.gap):
            notes.append(f"The experts take transformers' own path: {gap}.")
        if plan.mode.fused and self.runner.recurrent.lacks_library:
            notes.append("This model's recurrent layers run much faster with lesion's `recurrent` extra installed.")
        if self.streamed:
            notes.append("Weights are streamed one layer at a time.")
        self.setup = Setup(
            path=self._path(),
            packed=plan.mode.packed,
            batch_tokens=self.footprint.batch_tokens(self.room, device),
            decode_tokens=self.footprint.decode_tokens(self.room, device),
            token_noise=plan.token_noise,
            notes=notes,
        )

    def score(self, jobs: Sequence[Job], advance: Advance) -> Iterator[Floats]:
        groups = [self._alike([len(span.tokens) for span in job.spans]) for job in jobs]
        parts = [
            replace(job, spans=[job.spans[index] for index in group])
            for job, alike in zip(jobs, groups, strict=True)
            for group in alike
        ]
        scores = self._score_batches(parts, advance)
        for job, alike in zip(jobs, groups, strict=True):
            yield in_span_order([next(scores) for _ in alike], alike, job.spans)

    def observe(self, texts: Sequence[Sequence[int]], advance: Advance, condition: Condition = BASELINE) -> Traffic:
        distinct = list(dict.fromkeys(map(tuple, texts)))
        # Measuring each expert's output takes more memory for each token.
        lengths = [len(text) for text in distinct]
        groups = [
            [group[at] for at in alike]
            for group in batches(lengths, self.setup.batch_tokens // 2, not self.setup.packed)
            for alike in self._alike([lengths[index] for index in group])
        ]
        jobs = [Job([Span((*distinct[index], 0)) for index in group], [condition]) for group in groups]
        seen = Traffic.joined([part for wave in self._waves(jobs) for part in self._observe_wave(wave, advance)])
        place = {distinct[index]: at for at, index in enumerate(index for group in groups for index in group)}
        return seen.select([place[tuple(text)] for text in texts])

    def generate(self, prompts: Sequence[Prompt], conditions: Sequence[Condition]) -> list[list[Completion]]:
        with self.runner.engaged(ExecutionMode(fused=self.runner.mode.fused)):
            try:
                return generation.generate(self.runner, self.tokenizer, prompts, conditions, self.setup.batch_tokens)
            except torch.OutOfMemoryError as error:
                raise _out_of_memory() from error

    def attribute(self, texts: Sequence[Sequence[int]], asked: Attribution, advance: Advance) -> Floats:
        return attribution.attribute(self.runner, texts, asked, self.room, advance)

    def close(self) -> None:
        if self.streamed:
            self.streamed.close()

    def _path(self) -> str:
        runner, on_gpu = self.runner, self.runner.device.type == "cuda"
        parts = [f"transformers on {runner.device.type}", "packed" if runner.mode.packed else "padded by length"]
        if runner.mode.fused and not runner.fusion.gap:
            parts.append("Triton experts" if on_gpu else "sorted experts")
        else:
            parts.append("library experts")
        if runner.mode.fused and on_gpu:
            parts.append("Triton layers")
        if runner.recurrent.has_library:
            parts.append("flash-linear-attention")
        if self.streamed:
            parts.append("streamed")
        return ", ".join(parts)

    def _alike(self, lengths: list[int]) -> list[list[int]]:
        """Texts that run together. Padded ones are split by length, wherever that saves more than a batch costs."""
        if self.setup.packed:
            return [list(range(len(lengths)))]
        layout, on_gpu = self.runner.routers.layout, self.runner.device.type == "cuda"
        return like_lengths(lengths, GPU_BATCH_COST if on_gpu else CPU_EXPERT_COST * layout.experts // layout.active)

    def _score_batches(self, jobs: Sequence[Job], advance: Advance) -> Iterator[Floats]:
        rows: list[Floats] = []
        for wave in self._waves(jobs):
            for piece, scores in zip(wave, self._score_wave(wave, advance), strict=True):
                rows.append(scores[1:] if piece.job.prune else scores)
                if piece.ends_job:
                    yield np.concatenate(rows)
                    rows = []

    def _waves(self, jobs: Sequence[Job]) -> Iterator[list[Piece]]:
        """Pieces of jobs whose hidden states fit at once.

        Splitting a job's conditions changes no score, since every piece has the same batch.
        """
        device = self.runner.device
        on_device = self.footprint.state_room(self.room, self.setup.batch_tokens, device)
        on_host = free_memory(torch.device("cpu")) - 2 * self.footprint.largest_layer
        room = on_device + (max(0, on_host) if self.streamed and device.type == "cuda" else 0)
        wave: list[Piece] = []
        used = 0
        for job in jobs:
            lengths = [len(span.tokens) for span in job.spans]
            each = self.footprint.state_per_token * (sum(lengths) if self.setup.packed else len(lengths) * max(lengths))
            step = max(1, room // each - 2)
            for start in range(0, len(job.conditions), step):
                part = replace(job, conditions=job.conditions[start : start + step])
                needed = each * (len(part.conditions) + 1)
                if wave and (not self.streamed or used + needed > room):
                    yield wave
                    wave, used = [], 0
                used += needed
                spills = room > on_device and used > on_device
                wave.append(Piece(part, spills, ends_job=start + step >= len(job.conditions)))
        if wave:
            yield wave

    def _task(self, piece: Piece) -> Task:
        job = piece.job
        conditions = [BASELINE, *job.conditions] if job.prune else job.conditions
        # States that may wait in host memory are never pruned, so that no score depends on the free memory.
        prune = job.prune and not (self.streamed and self.runner.device.type == "cuda")
        return Task(Batch(job.spans, self.setup.packed, self.runner.device), conditions, prune, piece.spills)

    def _score_wave(self, wave: list[Piece], advance: Advance) -> list[Floats]:
        try:
            with self.runner.engaged():
                return self.runner.score([self._task(piece) for piece in wave], advance)
        except torch.OutOfMemoryError as error:
            if len(wave) == 1 and len(wave[0].job.conditions) == 1:
                raise _out_of_memory() from error
        # Hold fewer hidden states at once. The batches stay as they are.
        self.runner.stop_replaying()
        torch.cuda.empty_cache()
        if len(wave) > 1:
            middle = len(wave) // 2
            return self._score_wave(wave[:middle], advance) + self._score_wave(wave[middle:], advance)
        job = wave[0].job
        halves = job.conditions[: len(job.conditions) // 2], job.conditions[len(job.conditions) // 2 :]
        first, second = (
            self._score_wave([replace(wave[0], job=replace(job, conditions=half))], advance)[0] for half in halves
        )
        return [np.concatenate([first, second[1:] if job.prune else second])]

    def _observe_wave(self, wave: list[Piece], advance: Advance) -> list[Traffic]:
        runner, layout = self.runner, self.runner.routers.layout
        tasks = [self._task(piece) for piece in wave]
        tallies = {
            id(task): Tally(len(task.batch.spans), len(layout.layers), layout.experts, runner.device) for task in tasks
        }
        chosen: dict[int, Tensor] = {}

        def on_routing(site: Site, indices: Tensor, weights: Tensor) -> None:
            assert runner.current
            chosen[site.row] = indices
            tallies[id(runner.current)].add(site.row, runner.current.batch.owners, indices, weights)

        def on_output(site: Site, sizes: Tensor) -> None:
            assert runner.current
            tallies[id(runner.current)].add_sizes(site.row, runner.current.batch.owners, chosen.pop(site.row), sizes)

        with runner.engaged(), ExitStack() as hooks:
            runner.steering.listener = on_routing
            for site in runner.routers.sites:
                hooks.enter_context(output_sizes(site, partial(on_output, site)))
            try:
                for _ in runner.finals(tasks, advance):
                    pass
            except torch.OutOfMemoryError as error:
                raise _out_of_memory() from error
        return [tally.traffic() for tally in tallies.values()]


def _can_go_fast(model: Any, operations: float) -> tuple[bool, list[str]]:
    device, dtype = device_of(model), model.get_input_embeddings().weight.dtype
    if len(set(getattr(model, "hf_device_map", {}).values())) > 1:
        return False, ["The model is split between devices, so it takes transformers' own path."]
    if device.type == "cpu":
        if cpu.is_emulated(dtype):
            return True, [
                "This processor has no instructions for this dtype; float32 is faster, with twice the memory."
            ]
        return True, []
    if device.type != "cuda" or not find_spec("triton") or torch.cuda.get_device_capability(device) < (8,):
        return False, ["The fused kernels need Triton and an Ampere or later GPU."]
    if dtype == torch.float32:
        return False, ["The fused kernels cover bfloat16 and float16, which are several times faster than float32."]
    return operations >= WORTH_COMPILING, []


def _out_of_memory() -> RunError:
    # A run keeps the batch size and the path that it began with, so a smaller --memory helps only a new one.
    return RunError(
        "The device ran out of memory on one batch. Finished work is kept: free the device, and run the same command "
        "again. Or start again in a new --out folder with a smaller --memory, which makes the batches smaller."
    )
