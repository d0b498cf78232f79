"""Keep each token's routing for a few atlas texts, which the report's explorer shows."""

from itertools import accumulate, zip_longest

import numpy as np

from lesion.core.requests import Traffic
from lesion.engines.protocol import Advance
from lesion.execution.executor import Executor
from lesion.execution.run import Run
from lesion.metrics.cases import Case
from lesion.metrics.pieces import token_pieces
from lesion.records.cards import SampleText
from lesion.store.cards import RoutingSample, write_sample
from lesion.study.section import ATLAS

MOST_SLOTS, MOST_TOKENS = 1_500_000, 8192
"""A slot is one of a token's experts in one layer, and takes under three bytes of the page."""
TEXTS_AN_AXIS, SHORTEST_CUT, LONGEST_CUT = 4, 24, 256


def observe_with_sample(executor: Executor, run: Run, advance: Advance, whole_atlas: bool = True) -> Traffic:
    """The sample is heard during the atlas's own pass. An engine that hides single tokens leaves none."""
    cases, lengths = _chosen(run)
    texts = [case.spans[0].tokens for case in cases]
    traffic, routed = executor.engine.observe_closely(run.atlas_texts if whole_atlas else texts, texts, advance)
    if routed:
        starts = accumulate(map(len, texts[:-1]), initial=0)
        kept = np.concatenate([start + np.arange(length) for start, length in zip(starts, lengths, strict=True)])
        tokenizer = executor.model.checkpoint.tokenizer
        shown = [
            SampleText(axis=case.axis, item=case.item.id, pieces=token_pieces(tokenizer, text[:length]))
            for case, text, length in zip(cases, texts, lengths, strict=True)
        ]
        shares = np.stack([routed.shares(row)[kept] for row in range(len(routed.experts))])
        write_sample(run.folder, RoutingSample(shown, routed.experts[:, kept], shares))
    return traffic


def _chosen(run: Run) -> tuple[list[Case], list[int]]:
    """Each axis's first texts in turn, and how many tokens of each are kept."""
    layout, axes = run.record.layout, run.atlas_axes
    room = min(MOST_TOKENS, MOST_SLOTS // (len(layout.layers) * layout.active))
    cut = int(np.clip(room // (TEXTS_AN_AXIS * len(axes)), SHORTEST_CUT, LONGEST_CUT))
    cases = [case for turn in zip_longest(*(run.cases[ATLAS, axis] for axis in axes)) for case in turn if case]
    lengths = [min(cut, len(case.spans[0].tokens)) for case in cases]
    count = max(1, sum(total <= room for total in accumulate(lengths)))
    return cases[:count], lengths[:count]
