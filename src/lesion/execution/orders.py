"""What the first rank tells the others. Paths are relative to the run folder, which machines may mount differently."""

from pathlib import Path

from lesion.core.conditions import Condition, Mosaic
from lesion.execution.lazy_engine import EngineRequest
from lesion.execution.sweep import Piece
from lesion.items.stored import Cases
from lesion.records.base import Record
from lesion.store.scores import Cell, Scores


class PieceOrder(Record):
    scores: str
    cases: list[tuple[str, str, str]]
    """Pass, axis and item."""
    conditions: list[Condition | Mosaic]
    by_token: frozenset[str]
    prune: bool
    tested: frozenset[str]
    folds: list[int]
    kept: frozenset[Cell]

    @staticmethod
    def of(piece: Piece, root: Path) -> "PieceOrder":
        return PieceOrder(
            scores=piece.scores.path.relative_to(root).as_posix(),
            cases=[(case.pass_name, case.axis, case.item.id) for case in piece.cases],
            conditions=list(piece.conditions),
            by_token=piece.by_token,
            prune=piece.prune,
            tested=piece.tested,
            folds=list(piece.folds),
            kept=frozenset(piece.kept),
        )


class SweepOrder(Record):
    engine: EngineRequest
    run: str
    """The folder that holds the items."""
    plan: str
    shares: list[list[PieceOrder]]
    """For each rank."""

    def pieces(self, rank: int, root: Path, cases: Cases) -> list[Piece]:
        by_id = {(*key, case.item.id): case for key, each in cases.items() for case in each}
        return [
            Piece(
                Scores(root / each.scores),
                [by_id[key] for key in each.cases],
                each.conditions,
                each.by_token,
                each.prune,
                each.tested,
                each.folds,
                each.kept,
            )
            for each in self.shares[rank]
        ]


class Order(Record):
    sweep: SweepOrder | None = None
    """None when the work is over."""
    written: list[str] = []
    """Then, the names of its results."""
