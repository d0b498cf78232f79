"""Ranks under torchrun. They share nothing but the run folder, and only ever wait for each other."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta


@dataclass(frozen=True)
class Team:
    rank: int = 0
    size: int = 1

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def meet(self) -> None:
        if self.size > 1:
            import torch.distributed

            torch.distributed.barrier()

    def lead(self, work: Callable[[], object]) -> None:
        """The first rank does it, and the others wait."""
        if self.leads:
            work()
        self.meet()


@contextmanager
def joined() -> Iterator[Team]:
    if "TORCHELASTIC_RUN_ID" not in os.environ or int(os.environ.get("WORLD_SIZE", "1")) == 1:
        yield Team()
        return
    import torch.distributed

    torch.distributed.init_process_group("gloo", timeout=timedelta(days=7))
    try:
        yield Team(torch.distributed.get_rank(), torch.distributed.get_world_size())
    finally:
        torch.distributed.destroy_process_group()
