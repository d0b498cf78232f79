"""Give routers a faster `topk`, below the layer at which a condition edits their ranking."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from lesion.routing.sites import Routers

LONGEST_ROW = 1024


class FastTopK(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        return (_top_k if func in (torch.topk, Tensor.topk) else func)(*args, **kwargs or {})


def _top_k(scores: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    from lesion.engines.kernels.ranking import top_indices

    covered = largest and dim % scores.ndim == scores.ndim - 1 and 0 < k <= scores.shape[-1] <= LONGEST_ROW
    if not covered or scores.dtype not in (torch.float32, torch.bfloat16, torch.float16):
        return torch.topk(scores, k, dim, largest, sorted)
    indices = top_indices(scores, k)
    return torch.return_types.topk((scores.gather(-1, indices), indices))


@contextmanager
def fast_ranking(routers: Routers) -> Iterator[None]:
    """The mode is entered before a router's other hooks and left after them, so theirs sees each call first."""
    with ExitStack() as hooks, ExitStack() as entered:

        def begin(*_: Any) -> None:
            entered.enter_context(FastTopK())

        for site in routers.sites:
            hooks.enter_context(site.selector.register_forward_pre_hook(begin, prepend=True))
            hooks.enter_context(site.selector.register_forward_hook(lambda *_: entered.close(), always_call=True))
        yield
