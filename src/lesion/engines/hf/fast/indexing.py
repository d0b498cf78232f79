"""Skip the indexer of sparse attention on texts so short that it selects every earlier token.

That is most of such a model's time on the items of an audit. Nothing is assumed of the budget: each width is tried
with the model's own indexer, and a shorter row's selections are among a longer one's.
"""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from functools import partial
from math import inf
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache

from lesion.engines.hf.stock import Patch, is_hooked, is_stock, settings_of


@dataclass
class Widths:
    """Of the rows that one kind of indexer has been given."""

    widest_dense: int = 0
    narrowest_sparse: float = inf


def indexer_patches(layers: nn.Module) -> Iterator[Patch]:
    """For rows that are padded on the right."""
    known: dict[Hashable, Widths] = {}
    for module in layers.modules():
        if type(module).__name__.endswith("Indexer") and is_stock(module) and not is_hooked(module):
            yield module, "forward", partial(_select, module, known.setdefault(settings_of(module), Widths()))


def _select(module: Any, widths: Widths, *args: Any, **kwargs: Any) -> Any:
    """[rows, width, slots]: the places that each token attends to, and -1 in a spare slot."""
    given = (*args, *kwargs.values())
    if any(isinstance(each, Cache) for each in given):  # decoding, whose rows are padded on the left
        return type(module).forward(module, *args, **kwargs)
    rows, width = given[0].shape[:2]
    places = torch.arange(width, dtype=torch.int32, device=given[0].device)
    earlier = places.where(places <= places[:, None], -1).expand(rows, -1, -1)
    if width <= widths.widest_dense:
        return earlier
    selected = type(module).forward(module, *args, **kwargs)
    if width < widths.narrowest_sparse and _are_the_same(selected, earlier):
        widths.widest_dense = width
        return earlier
    widths.narrowest_sparse = min(width, widths.narrowest_sparse)
    return selected


def _are_the_same(selected: Any, earlier: Tensor) -> bool:
    width = earlier.shape[1]
    if not isinstance(selected, Tensor) or selected.ndim != 3 or selected.shape[:2] != earlier.shape[:2]:
        return False
    if selected.shape[2] < width:
        return False
    return torch.equal(selected.topk(width).values.int(), earlier.sort(descending=True).values)
