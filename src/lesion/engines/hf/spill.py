"""Host memory for the hidden states that a GPU has no room for between layers."""

from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor


class Spill:
    """Touching and pinning new memory is slow, so it is done while the GPU works on the batches before."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._thread = device, ThreadPoolExecutor(1)
        self._pinned: list[Tensor] = []

    def reserve(self, shape: tuple[int, ...], dtype: torch.dtype) -> Future[Tensor]:
        return self._thread.submit(self._pin, shape, dtype)

    def _pin(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        # torch's own pinned memory comes in powers of two, and is never given back.
        memory = torch.zeros(shape, dtype=dtype)
        with torch.cuda.device(self._device):
            torch.cuda.check_error(torch.cuda.cudart().cudaHostRegister(memory.data_ptr(), memory.nbytes, 0))
        self._pinned.append(memory)
        return memory

    def __enter__(self) -> "Spill":
        return self

    def __exit__(self, *_: Any) -> None:
        self._thread.shutdown(cancel_futures=True)
        for memory in self._pinned:
            torch.cuda.synchronize(self._device)
            torch.cuda.cudart().cudaHostUnregister(memory.data_ptr())
