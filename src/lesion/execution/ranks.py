"""Ranks under torchrun. The first runs the protocol, and tells the others what to score.

The others never look for a file that is yet to be written: a network file system would remember that it was missing.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta

from lesion.core.errors import RunError


@dataclass(frozen=True)
class Ranks:
    rank: int = 0
    size: int = 1

    @staticmethod
    def launched() -> "Ranks":
        if "TORCHELASTIC_RUN_ID" not in os.environ:
            return Ranks()
        return Ranks(int(os.environ.get("RANK", "0")), int(os.environ.get("WORLD_SIZE", "1")))

    @property
    def leads(self) -> bool:
        return self.rank == 0

    @contextmanager
    def joined(self) -> Iterator[None]:
        if self.size == 1:
            yield
            return
        import torch.distributed

        torch.distributed.init_process_group("gloo", timeout=timedelta(days=7))
        try:
            yield
        finally:
            torch.distributed.destroy_process_group()

    def barrier(self) -> None:
        if self.size > 1:
            import torch.distributed

            with _others_alive():
                torch.distributed.barrier()

    def broadcast(self, text: str = "") -> str:
        """The first rank's text, on every rank."""
        import torch.distributed

        sent = torch.frombuffer(bytearray(f" {text}".encode()), dtype=torch.uint8)
        length = torch.tensor([len(sent)])
        with _others_alive():
            torch.distributed.broadcast(length, 0)
            received = sent if self.leads else torch.empty(int(length), dtype=torch.uint8)
            torch.distributed.broadcast(received, 0)
        return received.numpy().tobytes().decode()[1:]


@contextmanager
def _others_alive() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise RunError("Another rank has stopped; see its message. Finished work is kept.") from error
