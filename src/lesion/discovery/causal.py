"""Check by ablation what the fast causal estimate says, where a family depends on it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from lesion.core.experts import ExpertSet, from_pairs, pairs
from lesion.core.progress import Progress
from lesion.core.requests import Floats
from lesion.discovery.probe import Probe
from lesion.families.atlas import Atlas
from lesion.records.discovery import Correction, MemberCheck

TEXTS = 2
"""For each axis. Few texts are enough to show a gross error, and an expert in doubt then gets all of them."""
TOLERANCE, RELATIVE_TOLERANCE = 0.1, 0.5

Expert = tuple[int, int]


def check_price(members: int, axes: int, mean_length: float) -> int:
    """Token passes, if no member is in doubt. Each that is costs one pass over the atlas."""
    return round((members + 1) * axes * TEXTS * mean_length)


def check_members(
    probe: Probe,
    atlas: Atlas,
    lengths: Sequence[int],
    choose: Callable[[Atlas], Mapping[str, ExpertSet]],
    progress: Progress,
) -> tuple[Atlas, MemberCheck]:
    """An atlas from which `choose` takes only experts that were ablated. Exact effects replace doubtful estimates."""
    everything = np.flatnonzero(atlas.labels >= 0).tolist()
    sample = [int(text) for axis in range(len(atlas.axes)) for text in np.flatnonzero(atlas.labels == axis)[:TEXTS]]
    estimated, effect, rows = atlas.effect, atlas.measures["effect"].copy(), atlas.layout.layers
    families = first_choice = choose(atlas)
    checked: set[Expert] = set()
    corrections = []
    while unchecked := sorted({each for family in families.values() for each in pairs(family)} - checked):
        checked.update(unchecked)
        with progress.stage("Checking members", len(unchecked) * sum(lengths[text] for text in sample)) as advance:
            rises = _rises(probe, unchecked, sample)
            advance(len(unchecked) * sum(lengths[text] for text in sample))
        for (layer, expert), rise in zip(unchecked, rises, strict=True):
            claimed = estimated[:, rows.index(layer), expert]
            gap = np.abs(_by_axis(atlas, rise, sample) - claimed)
            if (gap > np.maximum(TOLERANCE, RELATIVE_TOLERANCE * np.abs(claimed))).any():
                effect[everything, rows.index(layer), expert] = exact = _rises(probe, [(layer, expert)], everything)[0]
                before, after = (
                    dict(zip(atlas.axes, values.tolist(), strict=True))
                    for values in (claimed, _by_axis(atlas, exact, everything))
                )
                corrections.append(Correction(layer=layer, expert=expert, estimated=before, measured=after))
        atlas = replace(atlas, measures=atlas.measures | {"effect": effect})
        families = choose(atlas)
    out = {name: pairs(first_choice[name]) - pairs(family) for name, family in families.items()}
    replaced = {name: from_pairs(experts) for name, experts in out.items() if experts}
    return atlas, MemberCheck(ablated=len(checked), texts=len(sample), corrections=corrections, replaced=replaced)


def _rises(probe: Probe, experts: Sequence[Expert], texts: Sequence[int]) -> Floats:
    """[expert, text]."""
    nll = probe.nll([{}, *({layer: [expert]} for layer, expert in experts)], texts)
    return nll[1:] - nll[0]


def _by_axis(atlas: Atlas, values: Floats, texts: Sequence[int]) -> Floats:
    labels = atlas.labels[list(texts)]
    return np.bincount(labels, values) / np.bincount(labels)
