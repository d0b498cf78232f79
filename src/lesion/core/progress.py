from collections.abc import Callable, Iterator
from contextlib import contextmanager


class Progress:
    """Where a run says what it is doing. This one says nothing."""

    def note(self, message: str) -> None:
        pass

    @contextmanager
    def stage(self, title: str, total: float, done: float = 0) -> Iterator[Callable[[float], None]]:
        yield lambda _: None
