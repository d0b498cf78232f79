"""One executor for the protocol and its follow-ups. It owns the engine's life, the locks, the seeds and the ranks."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import asdict

import lesion
from lesion.core.errors import LesionError
from lesion.core.progress import Progress
from lesion.engines.checkpoint import Checkpoint
from lesion.engines.choice import Needs, require_capable
from lesion.engines.protocol import Engine, Options
from lesion.engines.quiet import quiet
from lesion.execution import sweep
from lesion.execution.cached_engine import CachedEngine
from lesion.execution.comparison import Block
from lesion.execution.lazy_engine import EngineRequest, LazyEngine
from lesion.execution.orders import Order, PieceOrder, SweepOrder
from lesion.execution.ranks import Ranks
from lesion.execution.run import Run
from lesion.execution.sweep import Piece
from lesion.records.run import ScoresRecord, Setup
from lesion.store.folder import RunFolder
from lesion.store.scores import Scores


class Executor:
    model: LazyEngine

    def __init__(self, root: RunFolder, options: Options, progress: Progress, ranks: Ranks, held: ExitStack) -> None:
        self.root, self.options, self.progress, self.ranks, self._held = root, options, progress, ranks, held
        self.runs: list[Run] = []
        """One for each seed, the study's own first."""

    @property
    def engine(self) -> CachedEngine:
        return self.model.get()

    @property
    def live_engine(self) -> Engine:
        """For work that listens to the model, and so must really run."""
        return self.engine.engine

    def use(self, engine: str, checkpoint: Checkpoint, needs: Needs, sample: Sequence[Sequence[int]]) -> None:
        """Refuses at once what the engine cannot do. The model loads only when there is work for it."""
        require_capable(engine, checkpoint, self.options, needs, self.ranks.size)
        request = EngineRequest.of(engine, checkpoint, needs)
        self.model = LazyEngine(request, checkpoint, self.options, sample, self.progress, self.root)
        self._held.callback(self.model.close)

    def hold(self, folder: RunFolder) -> Run:
        """Lock the folder until the work is over."""
        self._held.enter_context(folder.locked())
        self.runs.append(Run(folder))
        return self.runs[-1]

    def run(self, stage: Callable[["Executor", Run], None]) -> None:
        """For every seed, before any goes on."""
        for run in self.runs:
            stage(self, run)

    def sweep(self, run: Run, title: str, plan: str, blocks: Sequence[Block]) -> None:
        """Score what is not scored yet. `plan` is the hash of whatever decided the conditions."""
        pending: list[Piece] = []
        total = 0
        for scores in dict.fromkeys(block.scores for block in blocks):
            pieces, left = self._pieces(scores, [block for block in blocks if block.scores == scores], plan)
            pending += left
            total += sum(piece.cost for piece in pieces)
        if not pending:
            return
        shares = sweep.share_out(pending, self.ranks.size)
        if self.ranks.size > 1:
            order = SweepOrder(
                engine=self.model.request,
                run=run.folder.path.relative_to(self.root.path).as_posix(),
                plan=plan,
                shares=[[PieceOrder.of(piece, self.root.path) for piece in share] for share in shares],
            )
            self.ranks.broadcast(Order(sweep=order).model_dump_json())
        done = (total - sum(piece.cost for piece in pending)) / self.ranks.size
        with self.progress.stage(title, done + sum(piece.cost for piece in shares[0]), done) as advance:
            sweep.score(self.engine, shares[0], plan, advance)
        self.ranks.barrier()

    def _pieces(self, scores: Scores, blocks: Sequence[Block], plan: str) -> tuple[list[Piece], list[Piece]]:
        """All of them, and those still to do."""
        finished, record = scores.finished(plan), scores.record()
        if record is None or not finished:
            setup = Setup(**asdict(self.engine.setup))
            scores.begin(record := ScoresRecord(setup=setup, release=lesion.__version__))
        pieces = [piece for block in blocks for piece in sweep.cut(block, record.setup)]
        pending = sweep.unfinished(pieces, finished)
        if pending and record.release != lesion.__version__:
            # That release's way of rounding or of grading is not to be had any more.
            if record.setup.path != self.engine.setup.path or any(piece.generates for piece in pending):
                self.progress.note(f"Scoring again what lesion {record.release} began; see {scores.set_aside()}")
                return self._pieces(scores, blocks, plan)
        elif pending:
            self._require_same_path(scores)
        return pieces, pending

    def _require_same_path(self, scores: Scores) -> None:
        record, path = scores.record(), self.engine.setup.path
        if record and record.setup.path != path:
            raise LesionError(
                f"The scores in {scores.path} were begun with {record.setup.path}, and this is {path}. The two round "
                "differently and are never mixed. Resume with the device and --memory that it was begun with, or "
                "delete that folder to redo it."
            )

    def serve(self) -> list[str]:
        """What every rank but the first does."""
        runs: dict[str, Run] = {}
        while (order := Order.model_validate_json(self.ranks.broadcast())).sweep:
            asked = order.sweep
            run = runs.setdefault(asked.run, Run(RunFolder(self.root.path / asked.run)))
            if not hasattr(self, "model"):
                self.use(asked.engine.engine, asked.engine.checkpoint(), asked.engine.needs, run.atlas_texts)
            if pieces := asked.pieces(self.ranks.rank, self.root.path, run.cases):
                for scores in {piece.scores for piece in pieces}:
                    self._require_same_path(scores)
                sweep.score(self.engine, pieces, asked.plan, lambda _: None)
            self.ranks.barrier()
        return order.written


def execute(
    root: RunFolder, options: Options, progress: Progress, work: Callable[[Executor], list[str] | None]
) -> list[str]:
    """The first rank does `work`, and every rank gets the names that it returns."""
    ranks = Ranks.launched()
    with ranks.joined(), quiet(), ExitStack() as held:
        executor = Executor(root, options, progress if ranks.leads else Progress(), ranks, held)
        if not ranks.leads:
            return executor.serve()
        written = work(executor) or []
        if hasattr(executor, "model"):
            executor.model.note_savings()
        if ranks.size > 1:
            ranks.broadcast(Order(written=written).model_dump_json())
        return written
