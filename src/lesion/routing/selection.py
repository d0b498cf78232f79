"""Change which experts a router selects, while the router's own code runs.

Setting logits to -inf leaks wherever a bias is added before the top k, so the ranking itself is edited instead.

T tokens, C score columns (experts first), G groups.
"""

from collections.abc import Callable
from math import inf
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from lesion.core.experts import Layout
from lesion.routing.edits import LayerEdit, per_token

SOFTMAX = {torch.softmax, Tensor.softmax, F.softmax}
TOPK = {torch.topk, Tensor.topk}
MAX = {torch.max, Tensor.max}


class Selection(TorchFunctionMode):
    def __init__(self, edit: LayerEdit, layout: Layout, columns: int) -> None:
        super().__init__()
        self.edit, self.layout, self.columns = edit, layout, columns
        self.ranked = False

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        ranks = func in TOPK or (func in MAX and (len(args) > 1 or "dim" in kwargs))
        if not (ranks or func in SOFTMAX) or args[0].ndim < 2:
            return func(*args, **kwargs)
        scores, rest = args[0], args[1:]
        over_experts = scores.shape[-1] == self.columns
        within_groups = scores.shape[1:] == (self.layout.groups, self.columns // self.layout.groups)
        if not ranks:
            # The survivors share all the probability, as they would if the others were deleted.
            return func(self._without_masked(scores) if over_experts else scores, *rest, **kwargs)
        if over_experts:
            self.ranked = True
            chosen = func(self._key(scores), *rest, **kwargs)
            indices = chosen.indices if chosen.indices.ndim == scores.ndim else chosen.indices[..., None]
            return type(chosen)((scores.gather(-1, indices).view(chosen.indices.shape), chosen.indices))
        return func(self._key(scores) if within_groups else scores, *rest, **kwargs)

    def _table(self, table: Tensor, scores: Tensor) -> Tensor:
        padded = F.pad(table[:, :-1], (0, self.columns - self.layout.experts))  # [R, C]
        return per_token(padded, scores.numel() // self.columns, scores.device).reshape(scores.shape)

    def _without_masked(self, scores: Tensor) -> Tensor:
        return scores if self.edit.mask is None else scores.masked_fill(self._table(self.edit.mask, scores), -inf)

    def _key(self, scores: Tensor) -> Tensor:
        """[T, C] or [T, G, C / G]: masked experts rank last, forced ones first."""
        key = scores
        if self.edit.favour is not None:
            flat = scores.reshape(-1, self.columns).float()  # [T, C]
            finite = flat.where(flat.isfinite(), torch.nan)
            spread = (finite - finite.nanmean(-1, keepdim=True)).square().nanmean(-1, keepdim=True).sqrt()  # [T, 1]
            key = (flat + spread * self._table(self.edit.favour, flat)).view(scores.shape)
        if self.edit.inject is not None:
            # A router that picks one expert at a time marks those already taken with -inf.
            key = key.masked_fill(self._table(self.edit.inject, scores) & (scores > -inf), inf)
        return self._without_masked(key)
