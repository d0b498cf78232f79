"""Blocks cut into pieces, and pieces scored. A piece is one batch and one file. A kill loses at most two."""

from collections.abc import Iterator, Mapping, Sequence, Set
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, fields, replace
from functools import cached_property
from itertools import chain
from math import ceil

import pyarrow as pa

from lesion.core.batching import batches
from lesion.core.conditions import IDLE, Condition
from lesion.core.hashing import digest
from lesion.core.requests import Floats
from lesion.engines.protocol import Advance, Job
from lesion.execution.cached_engine import CachedEngine
from lesion.execution.comparison import Block
from lesion.metrics.cases import Case
from lesion.metrics.scoring import Result, graded_results, likelihood_results
from lesion.records.run import Setup
from lesion.store.scores import KEY, SCHEMA, Cell, cells_of

MOST_CONDITIONS = 32
"""In one piece."""


@dataclass(frozen=True)
class Piece(Block):
    kept: Set[Cell] = frozenset()
    """Those of its scores that another file holds, which was cut from other batches."""

    @property
    def grid(self) -> list[tuple[Case, Condition]]:
        """For each score that the engine gives, case after case."""
        by_case = zip(self.cases, self.folds, strict=True)
        return [(case, each.on(fold)) for case, fold in by_case for each in self.conditions]

    @property
    def cells(self) -> list[Cell]:
        return [(case.pass_name, each.name, case.axis, case.item.id) for case, each in self.grid if each != IDLE]

    @property
    def job(self) -> Job:
        by_case = zip(self.cases, self.folds, strict=True)
        spans = [replace(span, fold=fold) for case, fold in by_case for span in case.spans]
        return Job(spans, self.conditions, self.prune)

    def is_all_in(self, file: pa.Table) -> bool:
        """For the file of its name, which another may have been copied over."""
        cells = self.cells
        return len(file) == len(cells) and cells_of(file[:1]) == cells[:1]

    @cached_property
    def name(self) -> str:
        cases = [(case.pass_name, case.axis, case.item.id) for case in self.cases]
        return digest([cases, [condition.name for condition in self.conditions]])[:24]

    @cached_property
    def cost(self) -> int:
        return len(self.conditions) * sum(case.length - 1 for case in self.cases)

    @property
    def generates(self) -> bool:
        return self.cases[0].prompt is not None


def cut(block: Block, setup: Setup) -> Iterator[Piece]:
    """The same pieces every time, whichever of them are done, since a batch decides the rounding."""
    step = ceil(len(block.conditions) / ceil(len(block.conditions) / MOST_CONDITIONS))
    for generates in (False, True):
        chosen = [at for at, case in enumerate(block.cases) if (case.prompt is not None) == generates]
        cases, folds = [block.cases[at] for at in chosen], [block.folds[at] if block.folds else 0 for at in chosen]
        budget = max(1, setup.decode_tokens // step) if generates else setup.batch_tokens
        for group in batches([case.length for case in cases], budget, padded=generates or not setup.packed):
            for start in range(0, len(block.conditions), step):
                batch, conditions = [cases[index] for index in group], block.conditions[start : start + step]
                of_batch = [folds[index] for index in group]
                yield Piece(block.scores, batch, conditions, block.by_token, block.prune, block.tested, of_batch)


def unfinished(pieces: Sequence[Piece], files: Mapping[str, pa.Table]) -> list[Piece]:
    """Only files that were cut otherwise, as by another release, are compared cell by cell."""
    others, left = dict(files), []
    for piece in pieces:
        if piece.name in others and piece.is_all_in(others[piece.name]):
            del others[piece.name]
        else:
            left.append(piece)
    if not others:
        return left
    held = {cell for table in others.values() for cell in cells_of(table)}
    return [replace(piece, kept=held.intersection(piece.cells)) for piece in left if not held.issuperset(piece.cells)]


def share_out(pieces: Sequence[Piece], ranks: int) -> list[list[Piece]]:
    shares: list[list[Piece]] = [[] for _ in range(ranks)]
    loads = [0] * ranks
    for piece in pieces:
        idlest = loads.index(min(loads))
        loads[idlest] += piece.cost
        shares[idlest].append(piece)
    return shares


def score(engine: CachedEngine, pieces: Sequence[Piece], plan: str, advance: Advance) -> None:
    engine = engine.testing({name for piece in pieces for name in piece.tested})
    read = [piece for piece in pieces if not piece.generates]
    # A piece is written while the device works on the next.
    with ThreadPoolExecutor(1) as writer:
        writing = writer.submit(lambda: None)
        for piece, token_nll in zip(read, engine.score([piece.job for piece in read], advance), strict=True):
            writing.result()
            writing = writer.submit(_write_likelihoods, piece, plan, token_nll)
        writing.result()
    # Graders stay in this thread: some keep their time limit by a signal.
    for piece in (piece for piece in pieces if piece.generates):
        conditions = [each.on(0) for each in piece.conditions]
        written = engine.generate([case.prompt for case in piece.cases if case.prompt], conditions)
        _write(piece, plan, graded_results(piece.cases, written))
        advance(piece.cost)


def _write_likelihoods(piece: Piece, plan: str, token_nll: Floats) -> None:
    by_token = [condition.name in piece.by_token for condition in piece.conditions]
    _write(piece, plan, likelihood_results(piece.cases, token_nll, by_token))


def _write(piece: Piece, plan: str, results: list[list[Result]]) -> None:
    scored = zip(piece.grid, chain.from_iterable(results), strict=True)
    rows = [(case, condition, result) for (case, condition), result in scored if condition != IDLE]
    cells = piece.cells
    columns: dict[str, Sequence[object]] = dict(zip(KEY, zip(*cells, strict=True), strict=True))
    columns["group"] = [case.item.group for case, _, _ in rows]
    columns["operator"] = [condition.operator for _, condition, _ in rows]
    columns |= {each.name: [getattr(result, each.name) for _, _, result in rows] for each in fields(Result)}
    table, name = pa.table(columns, SCHEMA), piece.name
    if piece.kept:
        table, name = table.filter([cell not in piece.kept for cell in cells]), digest([name, sorted(piece.kept)])[:24]
    piece.scores.add(name, plan, table)
