"""Two passes over atlas text, with and without some experts, reduced to what a card needs.

L MoE layers, E experts, T tokens of all texts end to end, k experts for each, H hidden size.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from lesion.core.batching import batches
from lesion.core.conditions import BASELINE, Condition
from lesion.core.experts import ExpertSet, Layout
from lesion.core.requests import Floats, Ints, NotFiniteError, Span
from lesion.core.routed import Routed
from lesion.engines.hf.engine import TransformersEngine
from lesion.engines.hf.listening import Heard, listening
from lesion.engines.protocol import Advance, Engine, Job
from lesion.metrics.cases import Case

MOST_SLOTS = 2**26
"""Of routing that is held at once, at six bytes each. A streamed model is read twice for each such part."""


@dataclass(frozen=True)
class Use:
    """How each token uses the card's experts. All are [T]."""

    count: Ints
    weight: Floats
    gate: Floats
    """Before it is made a share, which is always 1 where a token takes one expert."""


@dataclass
class Company:
    """Sums over tokens, each [L, E + 1], with a last column for "no expert"."""

    chosen: Floats
    together: Floats
    """Each token counts as often as it uses the card's experts."""
    newly_chosen: Floats
    """Under ablation, on the tokens that used them in that layer."""
    vacated: Floats
    """[L]: how many such tokens there were."""


@dataclass
class Measured:
    rises: Floats
    """[T]: in each token's own NLL. NaN where it is not scored."""
    use: Use | None
    company: Company
    written: Floats | None
    """[H]"""


@dataclass
class _Tally:
    layout: Layout
    experts: ExpertSet
    uses: list[Use] = field(default_factory=list)

    def __post_init__(self) -> None:
        layers = len(self.layout.layers)
        chosen, together, newly_chosen = np.zeros((3, layers, self.layout.experts + 1))
        self.company = Company(chosen, together, newly_chosen, np.zeros(layers))

    def add(self, before: Routed, after: Routed) -> None:
        layout, company, tokens = self.layout, self.company, before.experts.shape[1]
        count, weight, gate = np.zeros(tokens, int), np.zeros(tokens), np.zeros(tokens)
        for layer, members in self.experts.items():
            row = layout.layers.index(layer)
            taken = np.isin(before.experts[row], members)  # [T, k]
            count += taken.sum(1)
            weight += before.shares(row).sum(1, where=taken) / len(self.experts)
            gate += before.weights[row].sum(1, where=taken)
            old, new = (each.experts[row, taken.any(1)] for each in (before, after))  # [tokens, k]
            arrivals = new[(new[:, :, None] != old[:, None]).all(2)]
            company.newly_chosen[row] += np.bincount(arrivals, minlength=layout.experts + 1)
            company.vacated[row] += len(old)
        by_slot = count.repeat(layout.active)
        for row, chosen in enumerate(before.experts):
            company.chosen[row] += np.bincount(chosen.ravel(), minlength=layout.experts + 1)
            company.together[row] += np.bincount(chosen.ravel(), by_slot, layout.experts + 1)
        self.uses.append(Use(count, weight, gate))


def measure(engine: Engine, layout: Layout, cases: Sequence[Case], ablation: Condition, advance: Advance) -> Measured:
    tally, parts = _Tally(layout, ablation.experts), list(_parts(cases, layout))
    rises, written = [], []
    for part in parts:
        baseline, before = _score(engine, part, BASELINE, advance, writers=ablation.experts)
        ablated, after = _score(engine, part, ablation, advance)
        rises.append(ablated - baseline)
        if before.routed and after.routed:
            tally.add(before.routed, after.routed)
        if before.written is not None:
            written.append(before.written)
    use = None
    if len(tally.uses) == len(parts):
        use = Use(*(np.concatenate([vars(each)[name] for each in tally.uses]) for name in ("count", "weight", "gate")))
    return Measured(np.concatenate(rises), use, tally.company, np.sum(written, 0) if written else None)


def _parts(cases: Sequence[Case], layout: Layout) -> Iterator[list[Case]]:
    part: list[Case] = []
    slots = 0
    for case in cases:
        if slots > MOST_SLOTS:
            yield part
            part, slots = [], 0
        part.append(case)
        slots += case.length * len(layout.layers) * layout.active
    yield part


def _score(
    engine: Engine, cases: Sequence[Case], condition: Condition, advance: Advance, writers: ExpertSet | None = None
) -> tuple[Floats, Heard]:
    """[T] NLLs, with NaN for a token that does not count."""
    spans, setup = [case.spans[0] for case in cases], engine.setup
    # Scoring never feeds a text's last token, so one more is added, whose score is dropped.
    spare = (0,) if isinstance(engine, TransformersEngine) else ()
    fed = [Span((*span.tokens, *spare), span.start) for span in spans]
    groups = batches([len(span.tokens) for span in fed], setup.batch_tokens, padded=not setup.packed)
    jobs = [Job([fed[index] for index in group], [condition]) for group in groups]
    losses = [np.full(len(span.tokens), np.nan) for span in spans]
    with listening(engine, [span.tokens for span in spans], writers) as heard:
        for group, (scores,) in zip(groups, engine.score(jobs, advance), strict=True):
            if not np.isfinite(scores).all():
                raise NotFiniteError
            ends = np.cumsum([fed[index].scored for index in group])
            for index, own in zip(group, np.split(scores, ends[:-1]), strict=True):
                scored = losses[index][spans[index].start :]
                scored[:] = own[: len(scored)]
                scored[cases[index].skipped] = np.nan
    return np.concatenate(losses), heard
