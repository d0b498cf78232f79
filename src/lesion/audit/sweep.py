"""Score items under conditions. Every experiment goes through here, and so resumes and spreads over ranks."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from functools import cached_property, partial
from os import cpu_count
from typing import Any

from lesion.audit.bench import Bench
from lesion.core.batching import batches
from lesion.core.conditions import Condition
from lesion.core.errors import LesionError
from lesion.core.hashing import digest
from lesion.core.requests import Completion, Floats, span_means
from lesion.engines.protocol import Job
from lesion.metrics.cases import Case
from lesion.metrics.registry import Accuracy, find_metric
from lesion.store.scores import Scores

MOST_CONDITIONS = 32
"""In one piece of work, which is what an interruption can lose."""


@dataclass(frozen=True)
class Block:
    """Each of these cases under each of these conditions, all on the same batches."""

    scores: Scores
    cases: Sequence[Case]
    conditions: Sequence[Condition]
    by_token: frozenset[str] = frozenset()
    """Conditions for which each token's NLL is kept."""
    prune: bool = False


@dataclass(frozen=True)
class Piece:
    block: Block
    cases: Sequence[Case]
    conditions: Sequence[Condition]

    @cached_property
    def name(self) -> str:
        cases = [(case.pass_name, case.axis, case.item.id) for case in self.cases]
        return digest([cases, [condition.name for condition in self.conditions]])[:24]

    @property
    def cost(self) -> int:
        return len(self.conditions) * sum(case.length - 1 for case in self.cases)

    @property
    def generates(self) -> bool:
        return self.cases[0].prompt is not None


def sweep(bench: Bench, title: str, plan: str, blocks: Sequence[Block]) -> None:
    """`plan` is the hash of whatever decided the conditions. Stored scores count only if they carry it."""
    bench.team.lead(lambda: _fix_batches(bench, blocks))
    pieces = [piece for block in blocks for piece in _pieces(block)]
    pending = [piece for piece in pieces if not piece.block.scores.has(piece.name, plan)]
    bench.team.meet()
    if mine := _share(pending, bench.team.rank, bench.team.size):
        _require_same_path(bench, {piece.block.scores for piece in mine})
        done = (sum(piece.cost for piece in pieces) - sum(piece.cost for piece in pending)) / bench.team.size
        with bench.progress.stage(title, done + sum(piece.cost for piece in mine), done) as advance:
            scored = [piece for piece in mine if not piece.generates]
            jobs = [Job([span for case in p.cases for span in case.spans], p.conditions, p.block.prune) for p in scored]
            for piece, job, token_nll in zip(scored, jobs, bench.engine.score(jobs, advance), strict=True):
                piece.block.scores.add(piece.name, plan, list(_likelihood_rows(piece, job, token_nll)))
            for piece in (piece for piece in mine if piece.generates):
                written = bench.engine.generate([case.prompt for case in piece.cases if case.prompt], piece.conditions)
                piece.block.scores.add(piece.name, plan, _graded_rows(piece, written))
                advance(piece.cost)
    bench.team.meet()


def _fix_batches(bench: Bench, blocks: Sequence[Block]) -> None:
    for scores in {block.scores for block in blocks}:
        if scores.engine() is None:
            scores.save_engine(asdict(bench.engine.setup))


def _require_same_path(bench: Bench, folders: set[Scores]) -> None:
    for scores in folders:
        stored = (scores.engine() or {})["path"]
        if stored != bench.engine.setup.path:
            raise LesionError(
                f"The scores in {scores.path} were begun with {stored}, "
                f"and this is {bench.engine.setup.path}. The two round "
                "differently and are never mixed. Resume on the same kind of device, or delete that folder to redo it."
            )


def _pieces(block: Block) -> Iterator[Piece]:
    setup = block.scores.engine() or {}
    count = -(-len(block.conditions) // MOST_CONDITIONS)
    step = -(-len(block.conditions) // count)
    for generates in (False, True):
        cases = [case for case in block.cases if (case.prompt is not None) == generates]
        budget = max(1, setup["decode_tokens"] // step) if generates else setup["batch_tokens"]
        for group in batches([case.length for case in cases], budget, padded=generates or not setup["packed"]):
            for start in range(0, len(block.conditions), step):
                yield Piece(block, [cases[index] for index in group], block.conditions[start : start + step])


def _share(pending: list[Piece], rank: int, ranks: int) -> list[Piece]:
    loads, mine = [0] * ranks, []
    for piece in pending:
        idlest = loads.index(min(loads))
        loads[idlest] += piece.cost
        if idlest == rank:
            mine.append(piece)
    return mine


def _row(case: Case, condition: Condition, score: float, **more: Any) -> dict[str, Any]:
    place = {"pass": case.pass_name, "condition": condition.name, "axis": case.axis, "item": case.item.id}
    flags = {"cut": case.cut, "unparsed": False, "cut_off": False, "timed_out": False, "tokens": 0, "bytes": 0}
    return {**place, **flags, "group": case.item.group, "operator": condition.operator, "score": score, **more}


def _likelihood_rows(piece: Piece, job: Job, token_nll: Floats) -> Iterator[dict[str, Any]]:
    means, span, token = span_means(token_nll, job.spans), 0, 0
    for case in piece.cases:
        lengths = [each.scored for each in case.spans]
        sizes = {"tokens": sum(lengths), "bytes": len("".join(case.pieces).encode())}
        for row, condition in enumerate(piece.conditions):
            if len(lengths) > 1:
                totals = means[row, span : span + len(lengths)] * lengths
                letter = chr(ord("A") + int(totals.argmin()))
                yield _row(
                    case, condition, float(letter == case.item.answer), output=letter, token_nll=totals.astype("f")
                )
            else:
                kept = token_nll[row, token : token + lengths[0]] if condition.name in piece.block.by_token else None
                yield _row(case, condition, float(means[row, span]), token_nll=kept, **sizes)
        span, token = span + len(lengths), token + sum(lengths)


def _graded_rows(piece: Piece, written: list[list[Completion]]) -> list[dict[str, Any]]:
    rows = []
    with ThreadPoolExecutor(max(1, (cpu_count() or 2) // 2)) as pool:
        for case, completions in zip(piece.cases, zip(*written, strict=True), strict=True):
            metric = find_metric(case.metric)
            assert isinstance(metric, Accuracy)
            texts = list(dict.fromkeys(completion.text for completion in completions))
            each = pool.map if case.metric == "code" else map  # only sandboxes run apart from this process
            grades = dict(zip(texts, each(partial(metric.grade, case.item), texts), strict=True))
            for condition, completion in zip(piece.conditions, completions, strict=True):
                grade = asdict(grades[completion.text])
                rows.append(_row(case, condition, **grade, cut_off=completion.cut_off, output=completion.text))
    return rows
