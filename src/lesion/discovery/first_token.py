"""Tell an expert that builds the attention sink, at a text's first token, from one that all tokens need."""

from collections.abc import Sequence

from lesion.core.experts import ExpertSet, pairs
from lesion.engines.protocol import Engine
from lesion.families.atlas import Atlas
from lesion.records.discovery import FirstTokenUse

LEAST_RATIO = 10


def first_token_use(
    engine: Engine, atlas: Atlas, tokens: Sequence[Sequence[int]], experts: ExpertSet
) -> list[FirstTokenUse]:
    """`tokens` has every atlas text. A first token is routed alone as it is in its text, since it sees nothing else."""
    if not experts:
        return []
    at_first = engine.observe([text[:1] for text in tokens], lambda _: None).mass.sum(0)  # [L, E]
    first = at_first / len(tokens)
    later = (atlas.measures["mass"].sum(0) - at_first).clip(min=0) / max(1, sum(len(text) - 1 for text in tokens))
    only_first = (first > LEAST_RATIO * later) & (later < 1 / atlas.layout.experts)
    cells = {(layer, expert): (atlas.layout.layers.index(layer), expert) for layer, expert in sorted(pairs(experts))}
    return [
        FirstTokenUse(
            layer=layer,
            expert=expert,
            first_token=first[cell],
            later_tokens=later[cell],
            only_first_token=only_first[cell],
        )
        for (layer, expert), cell in cells.items()
    ]
