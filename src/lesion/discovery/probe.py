"""All that discovery may ask of a model. Texts are named by their row in the atlas."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import ceil
from typing import Protocol

import numpy as np

from lesion.core.attribution import Attribution
from lesion.core.batching import batches
from lesion.core.conditions import Condition, Operator, mosaics
from lesion.core.experts import ExpertSet
from lesion.core.requests import Floats, Span, span_means
from lesion.engines.protocol import Engine, Job

FULL_ENOUGH = 1 / 4
"""Of the largest batch: from here on, a token costs about as little as it can."""


class Probe(Protocol):
    """Given the same answers and seed, discovery asks the same questions: a probe that remembers lets it resume."""

    @property
    def gradients(self) -> bool:
        """Whether `slopes` may be called."""
        ...

    def nll(self, sets: Sequence[ExpertSet], texts: Sequence[int]) -> Floats:
        """[set, text]: the exact NLL with each set ablated. The empty set is the baseline."""
        ...

    def slopes(self, under: ExpertSet, texts: Sequence[int]) -> Floats:
        """[text, layer, expert]: with `under` ablated, the estimated rise in NLL from toggling one expert."""
        ...


@dataclass(frozen=True)
class EngineProbe:
    engine: Engine
    tokens: Sequence[Sequence[int]]
    """Of every atlas text."""
    operator: Operator = "mask"
    gradients: bool = True
    largest_slope: float = Attribution.largest_slope

    def nll(self, sets: Sequence[ExpertSet], texts: Sequence[int]) -> Floats:
        setup, tokens = self.engine.setup, sum(len(self.tokens[text]) for text in texts)
        # A few texts cannot fill the device, so each of several copies takes another set. Neighbours in `sets` go
        # together, since they tend to part from the rest in the same layer.
        rounds = ceil(len(sets) / max(1, int(FULL_ENOUGH * setup.batch_tokens) // tokens))
        copies = ceil(len(sets) / rounds)
        spans = [Span(tuple(self.tokens[text]), fold=copy) for copy in range(copies) for text in texts]
        each = [Condition(f"set {index}", experts, self.operator) for index, experts in enumerate(sets)]
        conditions = each if copies == 1 else mosaics([each[copy::copies] for copy in range(copies)])
        groups = batches([len(span.tokens) for span in spans], setup.batch_tokens, not setup.packed)
        jobs = [Job([spans[index] for index in group], conditions) for group in groups]
        found = np.empty((len(conditions), len(spans)))
        for group, job, scores in zip(groups, jobs, self.engine.score(jobs, _ignore), strict=True):
            found[:, group] = span_means(scores, job.spans)
        return found.reshape(-1, len(texts))[: len(sets)]

    def slopes(self, under: ExpertSet, texts: Sequence[int]) -> Floats:
        asked = Attribution(self.operator, under, quick=True, largest_slope=self.largest_slope)
        return self.engine.attribute([self.tokens[text] for text in texts], asked, _ignore).astype(np.float32)


def _ignore(_: float) -> None:
    """Discovery counts its own token passes, so that remembered answers show as progress too."""
