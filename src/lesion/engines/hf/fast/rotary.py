"""Stand in for a model's rotary function. Its own function says what each position does, and a kernel applies that."""

from collections import deque
from collections.abc import Callable
from functools import cache
from itertools import product, takewhile
from typing import Any

import torch
from torch import Tensor

from lesion.engines.kernels.forms import RotaryForm

NAMES = ("apply_rotary_pos_emb", "apply_rotary_pos_emb_interleave", "apply_rotary_emb")
Options = tuple[tuple[str, Any], ...]


class Rotary:
    """For functions of one or two states, [1, heads, tokens, size] or [1, tokens, heads, size], and their angles."""

    def __init__(self, original: Callable[..., Any]) -> None:
        self.original = original
        self._recent: deque[tuple[tuple[Tensor, ...], RotaryForm, Tensor]] = deque(maxlen=2)
        """Layers of one kind get the same angles, and so the same tables."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        from lesion.engines.kernels.rotary import rotate

        states = list(takewhile(lambda given: isinstance(given, Tensor) and given.ndim == 4, args))
        angles, options = args[len(states) :], tuple(kwargs.items())
        fits = states and angles and all(isinstance(each, Tensor) and each.ndim == 3 for each in angles)
        if not fits or any(len(each) > 1 for each in args) or any(isinstance(v, Tensor) for _, v in options):
            return self.original(*args, **kwargs)
        size, kinds = states[0].shape[3], tuple((each.shape[2], each.is_complex()) for each in angles)
        form = rotary_form(self.original, len(states), size, kinds, options)
        if form is None or any(each.shape[3 - form.head_axis] != angles[0].shape[1] for each in states):
            return self.original(*args, **kwargs)
        tables = self._tables(form, len(states), size, angles, options)
        rotated = [rotate(form, each.movedim(form.head_axis, 2)[0], tables) for each in states]
        results = tuple(each[None].movedim(2, form.head_axis) for each in rotated)
        return results if len(results) > 1 else results[0]

    def _tables(self, form: RotaryForm, count: int, size: int, angles: tuple[Tensor, ...], options: Options) -> Tensor:
        for seen, seen_form, tables in self._recent:
            if (seen_form, tables.shape[2]) == (form, size) and all(a is b for a, b in zip(seen, angles, strict=True)):
                return tables
        tables = _tables_of(self.original, form, count, size, angles, options)
        if not (tables.is_cuda and torch.cuda.is_current_stream_capturing()):  # a graph's memory is not ours to keep
            self._recent.append((angles, form, tables))
        return tables


def _tables_of(
    original: Callable[..., Any], form: RotaryForm, count: int, size: int, angles: tuple[Tensor, ...], options: Options
) -> Tensor:
    """[tokens, 2, size]"""
    units = form.units(size, angles[0].device).repeat(1, angles[0].shape[1], 1, 1)
    return _apply(original, form, [units] * count, angles, options)[0][0].contiguous()


def _apply(
    original: Callable[..., Any], form: RotaryForm, states: list[Tensor], angles: tuple[Tensor, ...], options: Options
) -> list[Tensor]:
    """[1, tokens, heads, size] in and out."""
    results = original(*(each.movedim(2, form.head_axis) for each in states), *angles, **dict(options))
    return [each.movedim(form.head_axis, 2) for each in (results if len(states) > 1 else [results])]


@cache
def rotary_form(
    original: Callable[..., Any], count: int, size: int, kinds: tuple[tuple[int, bool], ...], options: Options
) -> RotaryForm | None:
    """`kinds` gives each angle tensor's channels, and whether it is complex."""
    stream = torch.Generator().manual_seed(0)
    states = list(torch.randn(count, 1, 5, 3, size, generator=stream))
    angles = tuple(
        torch.randn(1, 5, channels, dtype=torch.cfloat if is_complex else torch.float, generator=stream)
        for channels, is_complex in kinds
    )
    widths = [width for width in (kinds[0][0], 2 * kinds[0][0]) if width <= size and width % 2 == 0]
    for width, reads, writes, head_axis in product(widths, (False, True), (False, True), (1, 2)):
        form = RotaryForm(width, reads, writes, head_axis)
        try:
            theirs = _apply(original, form, states, angles, options)
            tables = _tables_of(original, form, count, size, angles, options)
            if all(torch.allclose(form(a, tables), b, atol=1e-5) for a, b in zip(states, theirs, strict=True)):
                return form
        except RuntimeError:  # the heads are on the other axis
            continue
    return None
