"""Make a card, and keep it in the run folder."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from lesion.analysis.intervals import Bootstrap
from lesion.audit.routing_sample import observe_with_sample
from lesion.core.hashing import generator
from lesion.core.requests import Floats
from lesion.engines.choice import Needs
from lesion.engines.hf.listening import logit_lens
from lesion.execution.executor import Executor
from lesion.execution.run import Run
from lesion.families.atlas import ranking
from lesion.followups.running import ModelPlace, reopen_model
from lesion.metrics.cases import Case
from lesion.records.cards import Card, Companion, Promoted, Replacement
from lesion.records.verdict import Bounds
from lesion.store.cards import read_sample
from lesion.store.documents import write_record
from lesion.study.section import ATLAS
from lesion.tools.cards.measuring import Measured, measure
from lesion.tools.cards.request import CardRequest
from lesion.tools.cards.tokens import Tokens, spelling

PROMOTED, NEIGHBOURS, FEWEST_GROUPS = 12, 6, 3
FIRST_TOKEN_WEIGHT, FIRST_TOKEN_RATIO = 0.25, 10
"""A first-token expert takes at least this weight there, and this many times what it takes elsewhere."""


def write_card(executor: Executor, request: CardRequest, place: ModelPlace) -> None:
    run = executor.hold(executor.root)
    cases = [case for axis, count in request.items.items() for case in run.cases[ATLAS, axis][:count]]
    lengths = [case.length for case in cases]
    needs = Needs(token_passes=2 * sum(lengths), longest=max(map(len, run.atlas_texts)))
    executor.use(run.record.inputs.model.engine, reopen_model(run, place), needs, run.atlas_texts)
    engine = executor.live_engine
    with executor.progress.stage("Card", needs.token_passes) as advance:
        measured = measure(engine, run.record.layout, cases, request.ablation, advance)
    write_record(request.path, _card(executor, run, request, cases, measured))
    if measured.use and not read_sample(run.folder):
        observe_with_sample(executor, run, lambda _: None, whole_atlas=False)


def _card(executor: Executor, run: Run, request: CardRequest, cases: Sequence[Case], measured: Measured) -> Card:
    ablation, tokenizer = request.ablation, executor.model.checkpoint.tokenizer
    tokens = Tokens(cases, tokenizer, measured.rises, measured.use)
    counts, mass, first = _use_by_text(executor, run, request, tokens)
    later = max(0, mass.sum() - first.sum()) / (tokens.lengths - 1).sum()
    texts_of = {axis: np.flatnonzero([case.axis == axis for case in cases]) for axis in request.items}
    effects = tokens.effects()
    contexts, others = tokens.contexts(generator(run.study.seed, "card", ablation.name))
    logits = logit_lens(executor.live_engine, measured.written) if measured.written is not None else None
    return Card(
        name=ablation.name,
        is_family=request.is_family,
        experts=ablation.experts,
        operator=run.study.operator,
        items=request.items,
        rate={axis: counts[own].sum() / tokens.lengths[own].sum() for axis, own in texts_of.items()},
        weight={axis: mass[own].sum() / tokens.lengths[own].sum() for axis, own in texts_of.items()},
        effect={axis: effects[own].mean() for axis, own in texts_of.items()},
        effect_ci={axis: _interval(run, [cases[at] for at in own], effects[own]) for axis, own in texts_of.items()},
        first_token_weight=first.mean(),
        later_token_weight=later,
        only_first_token=bool(first.mean() >= max(FIRST_TOKEN_WEIGHT, FIRST_TOKEN_RATIO * later)),
        contexts=contexts,
        other_contexts=others,
        hurts=tokens.most_hurt(),
        positions=tokens.by_position(),
        kinds=tokens.by_kind(),
        takes=tokens.commonest(),
        promotes=_promoted(tokenizer, logits),
        fires_with=_companions(run, request, measured),
        replaced_by=_replacements(run, measured) if ablation.operator == "mask" else [],
        limits=list(_limits(run, measured, has_lens=logits is not None)),
    )


def _use_by_text(executor: Executor, run: Run, request: CardRequest, tokens: Tokens) -> tuple[Floats, Floats, Floats]:
    """The count and the weight summed over each text, and the weight at its first token."""
    if use := tokens.use:
        counts, mass = (np.add.reduceat(each, tokens.starts, dtype=np.float64) for each in (use.count, use.weight))
        return counts, mass, use.weight[tokens.starts]
    atlas, experts = run.folder.load_atlas(), request.ablation.experts
    rows = np.concatenate(
        [np.flatnonzero(atlas.labels == atlas.axes.index(axis))[:count] for axis, count in request.items.items()]
    )
    # A first token is routed alone as it is in its text, since it sees nothing else.
    firsts, first_of = np.unique(tokens.ids[tokens.starts], return_inverse=True)
    alone = executor.live_engine.observe([(token,) for token in firsts.tolist()], lambda _: None).mass
    counts, mass, first = (
        table[:, atlas.members(experts)].sum(1, dtype=np.float64)
        for table in (atlas.measures["counts"], atlas.measures["mass"], alone)
    )
    return counts[rows], mass[rows] / len(experts), first[first_of] / len(experts)


def _interval(run: Run, cases: Sequence[Case], effects: Floats) -> Bounds | None:
    groups = [case.item.group for case in cases]
    if len(set(groups)) < FEWEST_GROUPS:
        return None
    bootstrap = Bootstrap(groups, run.study.rules.resamples, generator(run.study.seed, "card", cases[0].axis))
    (interval,) = bootstrap.intervals(effects[None], accuracy=False)
    return interval.low, interval.high


def _promoted(tokenizer: Any, logits: Floats | None) -> list[Promoted]:
    if logits is None or not logits.std():
        return []
    logits = logits[: len(tokenizer)]  # an output layer may be padded
    scores = (logits - logits.mean()) / logits.std()
    best = [token for token in ranking(scores)[:PROMOTED].tolist() if scores[token] > 0]
    return [Promoted(token=spelling(tokenizer, token), id=token, score=scores[token]) for token in best]


def _companions(run: Run, request: CardRequest, measured: Measured) -> list[Companion]:
    """By correlation over tokens, so that an expert that every token takes is nobody's companion."""
    if not measured.use or not measured.use.count.std():
        return []
    count, layers = measured.use.count, run.record.layout.layers
    overall, together = measured.company.chosen[:, :-1] / len(count), measured.company.together[:, :-1] / count.sum()
    spread = count.std() * np.sqrt(overall * (1 - overall))  # [L, E]
    correlation = np.divide(count.mean() * (together - overall), spread, out=np.zeros_like(spread), where=spread > 0)
    for layer, members in request.ablation.experts.items():
        correlation[layers.index(layer), members] = 0
    return [
        Companion(
            layer=layers[row],
            expert=expert,
            together=together[row, expert],
            overall=overall[row, expert],
            correlation=correlation[row, expert],
        )
        for row, expert in _largest(correlation)
    ]


def _replacements(run: Run, measured: Measured) -> list[Replacement]:
    if not measured.use:
        return []
    arrivals, vacated, layers = (
        measured.company.newly_chosen[:, :-1],
        measured.company.vacated,
        run.record.layout.layers,
    )
    # Chosen by count, since a layer that lost three tokens has high shares by chance.
    found = [
        Replacement(layer=layers[row], expert=expert, share=arrivals[row, expert] / vacated[row])
        for row, expert in _largest(arrivals)
    ]
    return sorted(found, key=lambda each: -each.share)


def _largest(table: Floats) -> list[tuple[int, int]]:
    cells = [divmod(cell, table.shape[1]) for cell in ranking(table.ravel())[:NEIGHBOURS].tolist()]
    return [cell for cell in cells if table[cell] > 0]


def _limits(run: Run, measured: Measured, has_lens: bool) -> Iterator[str]:
    if run.record.inputs.model.engine == "vllm":
        yield (
            "vLLM shows neither single tokens' routing nor an expert's output. So this card has no contexts, no rates "
            "by position or kind, no promoted tokens, and no experts that fire with it or replace it. For those, run "
            'the study with engine = "transformers" and --until atlas, and ask that folder.'
        )
        return
    if not measured.use:
        yield "This model's layers do not each route a token once, so the card has no routing of single tokens."
    if not has_lens:
        yield "This model has no single hidden state and norm before its output layer, so promoted tokens are unknown."
    if run.study.operator == "zero":
        yield "The run's operator is `zero`, under which no expert replaces another."
