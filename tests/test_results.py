import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lesion.core.requests import Completion, Prompt, Span
from lesion.metrics.cases import Case
from lesion.metrics.scoring import graded_results, likelihood_results
from lesion.study.formats import Item

QUESTION = Item("?", answer="B", options=["x", "y"])


@given(st.lists(st.lists(st.booleans(), min_size=1, max_size=6).filter(any), min_size=1, max_size=4))
def test_each_case_gets_the_mean_of_its_own_counted_tokens(masks):
    cases = [Case("p", "a", "choice", QUESTION, [Span((1, 2)), Span((1, 3, 4))])]
    for mask in masks:
        skipped = [index for index, counts in enumerate(mask) if not counts]
        cases.append(Case("p", "a", "nll", Item("t"), [Span((0,) * (len(mask) + 1))], skipped=skipped))
    losses = np.random.default_rng(0).random((2, 3 + sum(map(len, masks))), np.float32)
    choices, *texts = likelihood_results(cases, losses, [True, False])
    for condition, row in enumerate(map(iter, losses.tolist())):
        assert choices[condition].score == (next(row) > next(row) + next(row))
        for mask, results in zip(masks, texts, strict=True):
            counted = [loss for counts, loss in zip(mask, row, strict=False) if counts]
            assert (results[condition].score, results[condition].tokens) == (
                pytest.approx(np.mean(counted)),
                len(counted),
            )
            assert results[1].token_nll is None
            assert condition or results[0].token_nll.tolist() == counted


def test_thinking_is_stored_and_never_graded():
    case = Case("p", "a", "choice", QUESTION, prompt=Prompt((1,), 8))
    written = [[Completion("The answer is B", True, None)], [Completion("Answer: A</think>B", False, 17)]]
    unfinished, finished = graded_results([case], written)[0]
    assert (unfinished.score, unfinished.unparsed, unfinished.cut_off) == (0, True, True)
    assert (finished.score, finished.unparsed, finished.output) == (1, False, "Answer: A</think>B")
