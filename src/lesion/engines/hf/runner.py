"""Push batches through a model under many conditions, layer after layer.

Conditions that have agreed so far share one hidden state. The same order lets a model that does not fit load each
layer once for all its batches.

C conditions, B rows of W tokens (one row when packed), N scored tokens, H hidden size.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lesion.core.conditions import Condition, Mosaic
from lesion.core.errors import RunError
from lesion.core.requests import Floats, Ints
from lesion.engines.hf.batch import Batch
from lesion.engines.hf.fast.fusion import Fusion
from lesion.engines.hf.fast.packing import packed_attention_for
from lesion.engines.hf.fast.recurrent import Recurrent
from lesion.engines.hf.head import can_slice, token_nll
from lesion.engines.hf.plan import ExecutionMode, Plan
from lesion.engines.hf.replay import LayerSteps, Recorder
from lesion.engines.hf.spill import Spill
from lesion.engines.hf.stack import Call, Stack
from lesion.engines.hf.stock import is_hooked
from lesion.engines.protocol import Advance
from lesion.routing.edits import Edits, compile_edits
from lesion.routing.sites import Routers
from lesion.routing.steering import Steering

Hold = Callable[[int], AbstractContextManager[Any]]
"""Keeps one layer's weights on the device."""
FEW_TOKENS = 4096


@dataclass
class Task:
    batch: Batch
    conditions: Sequence[Condition | Mosaic]
    prune: bool = False
    """Needs the baseline first among the conditions, and no `spill`."""
    spill: bool = False
    """Keep hidden states in host memory between layers."""
    edits: list[Edits] = field(default_factory=list)
    parking: Future[Tensor] | None = None
    """Where they are kept: [C, B, W, H]."""


@dataclass
class State:
    members: list[int]
    """The conditions that share it."""
    batch: Batch
    hidden: Tensor
    """[B, W, H]"""
    calls: list[Call]
    columns: Ints | slice = field(default_factory=lambda: slice(None))
    """Which of the task's N scores this batch gives."""


class Runner:
    def __init__(
        self, model: Any, routers: Routers, plan: Plan, hold: Hold | None = None, running: Sequence[int] | None = None
    ) -> None:
        """`running` is for the self-test of a streamed model, which runs only some layers."""
        self.model, self.routers = model, routers
        self.mode, self.transform = plan.mode, plan.transform
        self.device, self.dtype = device_of(model), model.get_input_embeddings().weight.dtype
        self.hold: Hold = hold or (lambda _: nullcontext())
        self.running = running or range(len(routers.layers))
        self.stack, self.steering = Stack(model, routers), Steering(routers)
        self.current: Task | None = None
        self.recurrent = Recurrent(routers.layers, self.device)
        self._sliced = can_slice(model.get_output_embeddings())
        # A replay would skip the hooks that a user has put on the model.
        plain = not is_hooked(routers.layers) and not any(site.adapted for site in routers.sites)
        self._recorder = Recorder(self.device) if plan.mode.replayed and plain else None

    @cached_property
    def fusion(self) -> Fusion:
        return Fusion(self.model, self.routers, self.device)

    @property
    def attention_only(self) -> bool:
        """Whether the model is known to keep all its state in the attention cache."""
        return self.mode.packed and not self.recurrent.mixers

    def stop_replaying(self) -> None:
        """Gives back the memory that recordings hold."""
        self._recorder = None

    @contextmanager
    def engaged(self, mode: ExecutionMode | None = None, gradients: bool = False) -> Iterator[None]:
        """Everything that lesion does to a model happens inside this, and is undone after it.

        Decoding and gradients pass a `mode` that leaves out what they cannot use of the plan's.
        """
        mode = mode or self.mode
        with ExitStack() as stack:
            stack.enter_context(torch.set_grad_enabled(gradients))
            if self.device.type == "cuda":
                stack.enter_context(torch.cuda.device(self.device))
            for module in self.model.modules():
                if module.training:
                    module.training = False
                    stack.callback(setattr, module, "training", True)
            if mode.fused:
                stack.enter_context(self.fusion.applied(mode.packed))
            if mode.packed:
                stack.enter_context(packed_attention_for(self.routers.backbone))
            stack.enter_context(self.recurrent.applied(mode.packed))
            self.steering = stack.enter_context(Steering(self.routers).attached())
            yield

    def score(self, tasks: Sequence[Task], advance: Advance) -> list[Floats]:
        """For each task, [C, N]."""
        head = self.model.get_output_embeddings()
        found = []
        for index, state, final in self.finals(tasks, advance):
            rows = final.flatten(0, 1)[state.batch.positions.to(final.device)]  # [N, H]
            nll = token_nll(head, self.transform, rows, state.batch.targets, self.mode.fused, self._sliced)
            found.append((index, state.members, state.columns, nll))
        results = [np.empty((len(task.conditions), task.batch.scored.sum()), np.float32) for task in tasks]
        for index, members, columns, nll in found:
            for member in members:
                if not isinstance(columns, slice):
                    results[index][member] = results[index][0]
                results[index][member, columns] = nll.cpu().numpy()
        return results

    def finals(self, tasks: Sequence[Task], advance: Advance) -> Iterator[tuple[int, State, Tensor]]:
        """The output layer's [B, W, H] input, for each task and each distinct condition, the first condition first."""
        for task in tasks:
            by_fold = [each.folds if isinstance(each, Mosaic) else [each] for each in task.conditions]
            task.edits = [compile_edits(each, self.routers.layout, self.device) for each in by_fold]
        size = self.model.get_input_embeddings().weight.shape[1]
        with Spill(self.device) as spill:
            for task in (task for task in tasks if task.spill):
                task.parking = spill.reserve((len(task.conditions), *task.batch.shape, size), self.dtype)
            yield from (self._by_layer if self.mode.layerwise else self._by_condition)(tasks, advance)
        self.steering.prove()

    def _by_condition(self, tasks: Sequence[Task], advance: Advance) -> Iterator[tuple[int, State, Tensor]]:
        for index, task in enumerate(tasks):
            for members in _agreeing(task, range(len(task.conditions)), self.running):
                with self._under(task, members, task.batch, self.running):
                    final = self.stack.whole(task.batch)
                yield index, State(members, task.batch, final, []), final
                advance(len(task.batch.real) * len(members))

    def _by_layer(self, tasks: Sequence[Task], advance: Advance) -> Iterator[tuple[int, State, Tensor]]:
        states: list[list[State]] = [[] for _ in tasks]
        for layer in self.running:
            with self.hold(layer):
                for task, pending in zip(tasks, states, strict=True):
                    if not pending:
                        pending.append(
                            State(list(range(len(task.conditions))), task.batch, *self.stack.enter(task.batch))
                        )
                    self._through_layer(task, pending, layer)
                    advance(len(task.batch.real) * len(task.conditions) / len(self.running))
        for index, pending in enumerate(states):
            while pending:
                state = pending.pop(0)
                yield index, state, self.stack.leave(state.batch, state.hidden.to(self.device, non_blocking=True))

    def _through_layer(self, task: Task, states: list[State], layer: int) -> None:
        """Replaces each state as soon as it is used, so that the old and the new are never all held at once."""
        states.sort(key=lambda state: state.batch is not task.batch)  # replays need one batch at a time
        due = Counter(id(state.batch) for state in states for _ in _agreeing(task, state.members, [layer]))
        batch = None
        for _ in range(len(states)):
            if states[0].batch is not batch:
                batch = states[0].batch
                steps = LayerSteps(self.stack, self.steering, layer, self._recorder, due[id(batch)])
            states.extend(self._branches(task, states.pop(0), layer, steps))

    def _branches(self, task: Task, state: State, layer: int, steps: LayerSteps) -> list[State]:
        hidden = state.hidden.to(self.device, non_blocking=True) if task.spill else state.hidden
        groups = _agreeing(task, state.members, [layer])
        branches: list[State] = []
        for members in groups:
            with self._under(task, members, state.batch, [layer]):
                # Some layers write into their input.
                output = steps.run(hidden.clone() if len(groups) > 1 else hidden, state.calls)
            parked = task.parking.result()[members[0]] if task.parking else None
            if parked is not None and (parked.shape, parked.dtype) == (output.shape, output.dtype):
                output = parked.copy_(output, non_blocking=True)
            branch = replace(state, members=members, hidden=output)
            last_edit = all(max(task.edits[member], default=-1) == layer for member in members)
            if task.prune and branches and 0 in branches[0].members and last_edit:
                branches += self._pruned(branch, branches[0])
            else:
                branches.append(branch)
        return branches

    def _pruned(self, branch: State, baseline: State) -> list[State]:
        """Keep only the texts whose hidden states differ from the baseline's by more than fp32 rounding."""
        ours, theirs = branch.hidden.flatten(2).flatten(0, 1), baseline.hidden.flatten(2).flatten(0, 1)  # [B x W, H]
        moved = ~((ours - theirs).abs().amax(1) <= 1e-6 * theirs.abs().amax(1))  # [B x W]
        rows = set(branch.batch.owners[moved].unique().tolist()) - {len(branch.batch.lengths)}
        if not rows:
            baseline.members = baseline.members + branch.members
            return []
        # A smaller batch cannot share the others' replays, and would take longer than this one.
        if len(rows) == len(branch.batch.lengths) or (self.device.type == "cuda" and branch.batch.tokens < FEW_TOKENS):
            return [branch]
        batch, hidden, columns = branch.batch.subset(rows, branch.hidden)
        return [State(branch.members, batch, hidden, self.stack.enter(batch)[1], columns)]

    @contextmanager
    def _under(self, task: Task, members: list[int], batch: Batch, layers: Sequence[int]) -> Iterator[None]:
        edits = task.edits[members[0]]
        if isinstance(task.conditions[members[0]], Mosaic):
            edits = {layer: edits[layer].spread(batch.folds) for layer in layers if layer in edits}
        self.current, self.steering.edits = task, edits
        self.steering.slots.clear()
        yield
        due = batch.tokens * self.routers.layout.active
        for layer in set(layers) & set(self.routers.layout.layers):
            if self.steering.slots[layer] < due:
                raise RunError(f"Layer {layer} routed {self.steering.slots[layer]} of {due} slots. Run `lesion check`.")


def device_of(model: Any) -> torch.device:
    embedding = model.get_input_embeddings().weight
    return torch.device("cpu") if embedding.is_meta else embedding.device


def _agreeing(task: Task, members: Sequence[int], layers: Sequence[int]) -> list[list[int]]:
    groups: dict[Any, list[int]] = {}
    for member in members:
        groups.setdefault(tuple(task.conditions[member].at(layer) for layer in layers), []).append(member)
    return list(groups.values())
