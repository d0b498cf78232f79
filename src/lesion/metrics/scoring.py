"""From what an engine answers to one result for each case and condition."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from os import cpu_count
from string import ascii_uppercase

import numpy as np

from lesion.core.requests import Completion, Floats, span_means
from lesion.metrics.cases import Case
from lesion.metrics.graders import UNPARSED, Grade
from lesion.metrics.registry import Accuracy, find_metric

SANDBOXES = max(1, (cpu_count() or 2) // 2)
"""At a time."""


@dataclass(frozen=True)
class Result:
    """One case under one condition. The fields are columns of the stored scores."""

    score: float
    tokens: int = 0
    bytes: int = 0
    cut: bool = False
    unparsed: bool = False
    cut_off: bool = False
    timed_out: bool = False
    output: str | None = None
    token_nll: Floats | None = None
    """For a likelihood, one for each of `Case.pieces`, if asked for. For a choice, each option's total."""


def likelihood_results(
    cases: Sequence[Case], token_nll: Floats, by_token: Sequence[bool] | None = None
) -> list[list[Result]]:
    """[case][condition], from an engine's [condition, scored token] for all the cases' spans in order.

    `by_token` says for each condition whether its tokens' NLLs are kept.
    """
    keep = [False] * len(token_nll) if by_token is None else by_token
    edges = np.cumsum([sum(span.scored for span in case.spans) for case in cases])
    return [
        _choices(case, own) if len(case.spans) > 1 else _likelihoods(case, own, keep)
        for case, own in zip(cases, np.split(token_nll, edges[:-1], axis=1), strict=True)
    ]


def _choices(case: Case, token_nll: Floats) -> list[Result]:
    results = []
    for totals in span_means(token_nll, case.spans) * [span.scored for span in case.spans]:
        letter = ascii_uppercase[int(totals.argmin())]
        right = float(letter == case.item.answer)
        results.append(Result(right, cut=case.cut, output=letter, token_nll=totals.astype(np.float32)))
    return results


def _likelihoods(case: Case, token_nll: Floats, keep: Sequence[bool]) -> list[Result]:
    means = span_means(token_nll, case.spans, [case.skipped])[:, 0]
    counted, size = np.delete(token_nll, case.skipped, axis=1), len("".join(case.pieces).encode())
    return [
        Result(float(mean), len(row), size, case.cut, token_nll=row if kept else None)
        for mean, row, kept in zip(means, counted, keep, strict=True)
    ]


def graded_results(cases: Sequence[Case], written: Sequence[Sequence[Completion]]) -> list[list[Result]]:
    """[case][condition], from an engine's [condition][prompt]."""
    results = []
    for case, completions in zip(cases, zip(*written, strict=True), strict=True):
        answers = list(dict.fromkeys(each.answer for each in completions))
        grades = dict(zip(answers, grade_all([(case, answer) for answer in answers]), strict=True))
        results.append([_graded(case, each, grades[each.answer]) for each in completions])
    return results


def _graded(case: Case, completion: Completion, grade: Grade) -> Result:
    return Result(
        grade.score,
        cut=case.cut,
        unparsed=grade.unparsed,
        cut_off=completion.cut_off,
        timed_out=grade.timed_out,
        output=completion.text,
    )


def grade_all(answers: Sequence[tuple[Case, str | None]]) -> list[Grade]:
    """An answer of None stands for a reply that never left its thinking."""
    if all(case.metric == "code" for case, _ in answers):  # only sandboxes run apart from this process
        with ThreadPoolExecutor(SANDBOXES) as pool:
            return list(pool.map(lambda each: _grade(*each), answers))
    return [_grade(case, answer) for case, answer in answers]


def _grade(case: Case, answer: str | None) -> Grade:
    metric = find_metric(case.metric)
    assert isinstance(metric, Accuracy)
    return UNPARSED if answer is None else metric.grade(case.item, answer)
