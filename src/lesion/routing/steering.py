"""Apply edits to a model's routers, and prove that they held."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lesion.core.errors import RunError
from lesion.routing.edits import Edits, LayerEdit, per_token
from lesion.routing.handover import tap
from lesion.routing.selection import Selection
from lesion.routing.sites import Routers, Site

UNTOUCHED = LayerEdit()


def count_violations(edit: LayerEdit, indices: Tensor) -> Tensor | None:
    """Slots that went to a masked expert, plus forced experts that got none. Stays on the device."""
    tokens, device = len(indices), indices.device
    counts = []
    if edit.mask is not None:
        counts.append(per_token(edit.mask, tokens, device).gather(1, indices).sum())
    if edit.inject is not None:
        forced = per_token(edit.inject, tokens, device)
        counts.append(forced.sum() - forced.gather(1, indices).sum())
    return sum(counts[1:], counts[0]) if counts else None


def drop_outputs(edit: LayerEdit, indices: Tensor, weights: Tensor) -> Tensor | None:
    """The weights under the `zero` operator, if it applies."""
    if edit.zero is None:
        return None
    return weights.masked_fill(per_token(edit.zero, len(indices), indices.device).gather(1, indices), 0)


class Steering:
    """Hooks on every MoE layer. `edits` may be swapped between forward passes."""

    def __init__(self, routers: Routers, edits: Edits | None = None) -> None:
        self.routers = routers
        self.edits: Edits = edits or {}
        self.listener: Callable[[Site, Tensor, Tensor], None] | None = None
        self.slots: Counter[int] = Counter()
        """Slots that reached each layer's experts, over all passes."""
        self._due: dict[int, int] = {}
        self._selections: dict[int, Selection] = {}
        self.violations: list[tuple[int, Tensor]] = []

    @contextmanager
    def attached(self) -> Iterator["Steering"]:
        with ExitStack() as hooks:
            for site in self.routers.sites:
                layer, selector = site.decoder_layer, site.selector
                for handle in (
                    layer.register_forward_pre_hook(partial(self._expect, site), with_kwargs=True),
                    selector.register_forward_pre_hook(partial(self._begin_selection, site)),
                    selector.register_forward_hook(partial(self._end_selection, site), always_call=True, prepend=True),
                    tap(site, self.routers.layout, partial(self._receive, site)),
                    layer.register_forward_hook(partial(self._account, site)),
                ):
                    hooks.enter_context(handle)
            hooks.callback(self._abandon)
            yield self

    def prove(self) -> None:
        """Stop if any edit was broken since the last call. This is the only wait for the device."""
        pending, self.violations = self.violations, []
        if not pending:
            return
        counts = torch.stack([count.to(pending[0][1].device) for _, count in pending]).tolist()
        for (layer, _), count in zip(pending, counts, strict=True):
            if count:
                raise RunError(
                    f"The intervention leaked in layer {layer}: {count} routing slots broke it, so nothing from this "
                    "batch was kept. Run `lesion check` on the model."
                )

    def _expect(self, site: Site, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        hidden = args[0] if args else kwargs["hidden_states"]
        self._due[site.layer] = self.slots[site.layer] + hidden.shape[:2].numel() * self.routers.layout.active

    def _begin_selection(self, site: Site, *_: Any) -> None:
        edit = self.edits.get(site.layer, UNTOUCHED)
        if edit.reroutes:
            self._selections[site.layer] = Selection(edit, self.routers.layout, site.columns).__enter__()

    def _end_selection(self, site: Site, _: Any, __: Any, output: Any) -> None:
        selection = self._selections.pop(site.layer, None)
        if selection:
            selection.__exit__(None, None, None)
            if output is not None and not selection.ranked:
                raise RunError(f"Layer {site.layer}'s router selects experts in a way that lesion cannot edit exactly.")

    def _abandon(self) -> None:
        # Ctrl-C skips even `always_call` hooks, and would leave a mode on torch's stack.
        while self._selections:
            self._selections.popitem()[1].__exit__(None, None, None)

    def _receive(self, site: Site, indices: Tensor, weights: Tensor) -> Tensor | None:
        edit = self.edits.get(site.layer, UNTOUCHED)
        indices = indices.long()
        self.slots[site.layer] += indices.numel()
        if (violations := count_violations(edit, indices)) is not None:
            self.violations.append((site.layer, violations))
        if self.listener:
            self.listener(site, indices, weights)
        return drop_outputs(edit, indices, weights)

    def _account(self, site: Site, *_: Any) -> None:
        if missing := self._due[site.layer] - self.slots[site.layer]:
            raise RunError(
                f"Layer {site.layer} bypasses its router: {missing} routing slots were not seen, so no result could be "
                "trusted. Load the model with transformers' own MoE code, without replacement kernels."
            )
