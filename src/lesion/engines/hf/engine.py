"""The engine protocol on a transformers model."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from lesion.core.attribution import Attribution
from lesion.core.batching import batches
from lesion.core.conditions import BASELINE, Condition
from lesion.core.errors import RunError
from lesion.core.requests import Completion, Floats, Prompt, Span, Traffic
from lesion.engines.hf import attribution, generation
from lesion.engines.hf.batch import Batch
from lesion.engines.hf.fast import cpu
from lesion.engines.hf.memory import footprint, free_memory
from lesion.engines.hf.runner import Path, Runner, Task
from lesion.engines.hf.selftest import Findings, self_test
from lesion.engines.hf.streaming.model import StreamedModel
from lesion.engines.protocol import Advance, Job, Setup
from lesion.routing.outputs import output_sizes
from lesion.routing.sites import Site, find_routers
from lesion.routing.tally import Tally

WORTH_COMPILING = 1e14
"""Operations. A shorter job ends on the library's path in less time than the kernels take to load."""

_tested: WeakKeyDictionary[Any, dict[Any, Findings]] = WeakKeyDictionary()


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
        if self.streamed:
            self.runner = Runner(self.streamed.model, self.streamed.routers, self.streamed.hold)
        else:
            self.runner = Runner(model, find_routers(model))
        runner, self.tokenizer, self.can_generate = self.runner, tokenizer, not self.streamed
        self.footprint = footprint(runner.model, runner.routers)
        # A streamed model has its embeddings in memory already, and its layers still to come.
        held = self.footprint.streamed(runner.device) if self.streamed else self.footprint.weights
        coming = held - self.footprint.outside_layers if self.streamed else 0
        self.room = min(free_memory(runner.device) - coming, memory - held if memory else 2**62)

        if runner.device.type == "cpu" and not (memory or self.streamed):
            cpu.keep_freed_memory()
        fast, notes = _can_go_fast(runner, 2 * self.footprint.active_parameters * token_passes)
        known, key = _tested.setdefault(runner.model, {}), (runner.device, runner.dtype, fast)
        if key not in known:
            known[key] = self_test(runner, sample, fast, bool(self.streamed))
        findings = known[key]
        runner.path, runner.finish = findings.path, findings.finish
        fused = runner.path.fused and not runner.fusion.gap
        experts = ("Triton" if runner.device.type == "cuda" else "sorted") if fused else "library"
        self.setup = Setup(
            path=(
                f"transformers on {runner.device.type}, {'packed' if runner.path.packed else 'padded'}, "
                f"{experts} experts"
            ),
            packed=runner.path.packed,
            batch_tokens=self.footprint.batch_tokens(self.room, runner.device),
            decode_tokens=self.footprint.decode_tokens(self.room, runner.device),
            token_noise=findings.token_noise,
            notes=notes + findings.notes + ["Weights are streamed one layer at a time."] * bool(self.streamed),
        )

    def score(self, jobs: Sequence[Job], advance: Advance) -> Iterator[Floats]:
        rows: list[Floats] = []
        for wave in self._waves(jobs):
            for (piece, _, last), scores in zip(wave, self._score_wave(wave, advance), strict=True):
                rows.append(scores[1:] if piece.prune else scores)
                if last:
                    yield np.concatenate(rows)
                    rows = []

    def observe(self, texts: Sequence[Sequence[int]], advance: Advance, condition: Condition = BASELINE) -> Traffic:
        distinct = list(dict.fromkeys(map(tuple, texts)))
        # Measuring each expert's output takes more memory for each token.
        groups = batches([len(text) for text in distinct], self.setup.batch_tokens // 2, not self.setup.packed)
        jobs = [Job([Span((*distinct[index], 0)) for index in group], [condition]) for group in groups]
        seen = Traffic.joined([part for wave in self._waves(jobs) for part in self._observe_wave(wave, advance)])
        place = {distinct[index]: at for at, index in enumerate(index for group in groups for index in group)}
        return seen.select([place[tuple(text)] for text in texts])

    def generate(self, prompts: Sequence[Prompt], conditions: Sequence[Condition]) -> list[list[Completion]]:
        with self.runner.engaged(Path(fused=self.runner.path.fused)):
            try:
                return generation.generate(self.runner, self.tokenizer, prompts, conditions, self.setup.batch_tokens)
            except torch.OutOfMemoryError as error:
                raise _out_of_memory() from error

    def attribute(self, texts: Sequence[Sequence[int]], asked: Attribution, advance: Advance) -> Floats:
        return attribution.attribute(self.runner, texts, asked, self.room, advance)

    def close(self) -> None:
        if self.streamed:
            self.streamed.close()

    def _waves(self, jobs: Sequence[Job]) -> Iterator[list[tuple[Job, bool, bool]]]:
        """Pieces of jobs whose hidden states fit at once, with whether each spills and whether it ends its job.

        Splitting a job's conditions changes no score, since every piece has the same batch.
        """
        device = self.runner.device
        on_device = self.footprint.state_room(self.room, self.setup.batch_tokens, device)
        on_host = free_memory(torch.device("cpu")) - 2 * self.footprint.largest_layer
        room = on_device + (max(0, on_host) if self.streamed and device.type == "cuda" else 0)
        wave: list[tuple[Job, bool, bool]] = []
        used = 0
        for job in jobs:
            lengths = [len(span.tokens) for span in job.spans]
            each = self.footprint.state_per_token * (sum(lengths) if self.setup.packed else len(lengths) * max(lengths))
            step = max(1, room // each - 2)
            for start in range(0, len(job.conditions), step):
                piece = replace(job, conditions=job.conditions[start : start + step])
                needed = each * (len(piece.conditions) + 1)
                if wave and (not self.streamed or used + needed > room):
                    yield wave
                    wave, used = [], 0
                used += needed
                wave.append((piece, room > on_device and used > on_device, start + step >= len(job.conditions)))
        if wave:
            yield wave

    def _task(self, job: Job, spill: bool) -> Task:
        conditions = [BASELINE, *job.conditions] if job.prune else job.conditions
        return Task(Batch(job.spans, self.setup.packed, self.runner.device), conditions, job.prune, spill)

    def _score_wave(self, wave: list[tuple[Job, bool, bool]], advance: Advance) -> list[Floats]:
        try:
            with self.runner.engaged(self.runner.path):
                return self.runner.score([self._task(job, spill) for job, spill, _ in wave], advance)
        except torch.OutOfMemoryError as error:
            if len(wave) == 1 and len(wave[0][0].conditions) == 1:
                raise _out_of_memory() from error
        # Hold fewer hidden states at once. The batches stay as they are.
        torch.cuda.empty_cache()
        if len(wave) > 1:
            middle = len(wave) // 2
            return self._score_wave(wave[:middle], advance) + self._score_wave(wave[middle:], advance)
        job, spill, _ = wave[0]
        halves = job.conditions[: len(job.conditions) // 2], job.conditions[len(job.conditions) // 2 :]
        first, second = (
            self._score_wave([(replace(job, conditions=half), spill, True)], advance)[0] for half in halves
        )
        return [np.concatenate([first, second[1:] if job.prune else second])]

    def _observe_wave(self, wave: list[tuple[Job, bool, bool]], advance: Advance) -> list[Traffic]:
        runner, layout = self.runner, self.runner.routers.layout
        tasks = [self._task(job, spill) for job, spill, _ in wave]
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

        with runner.engaged(runner.path), ExitStack() as hooks:
            runner.steering.listener = on_routing
            for site in runner.routers.sites:
                hooks.enter_context(output_sizes(site, partial(on_output, site)))
            try:
                for _ in runner.finals(tasks, advance):
                    pass
            except torch.OutOfMemoryError as error:
                raise _out_of_memory() from error
        return [tally.traffic() for tally in tallies.values()]


def _can_go_fast(runner: Runner, operations: float) -> tuple[bool, list[str]]:
    if len(set(getattr(runner.model, "hf_device_map", {}).values())) > 1:
        return False, ["The model is split between devices, so it takes transformers' own path."]
    if runner.device.type == "cpu":
        slow = "This processor has no instructions for this dtype; float32 is faster, with twice the memory."
        return True, [slow] * cpu.is_emulated(runner.dtype)
    if (
        runner.device.type != "cuda"
        or not find_spec("triton")
        or torch.cuda.get_device_capability(runner.device) < (8,)
    ):
        return False, ["The fused kernels need Triton and an Ampere or later GPU."]
    if runner.dtype == torch.float32:
        return False, ["The fused kernels cover bfloat16 and float16, which are several times faster than float32."]
    return operations >= WORTH_COMPILING, []


def _out_of_memory() -> RunError:
    return RunError(
        "The device ran out of memory on one batch. Finished work is kept: free the device, "
        "or pass a smaller --memory, "
        "and run the same command again."
    )
