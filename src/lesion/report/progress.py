"""Progress and time left, on standard error."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich import progress as bars
from rich.console import Console

from lesion.core.progress import Progress
from lesion.core.text import printable

LOG_SECONDS = 30


class ShownProgress(Progress):
    def __init__(self) -> None:
        self.console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)

    def note(self, message: str) -> None:
        self.console.print(printable(message))

    @contextmanager
    def stage(self, title: str, total: float, done: float = 0) -> Iterator[Callable[[float], None]]:
        live = self.console.is_terminal or self.console.is_jupyter
        columns = (
            bars.TextColumn(title),
            bars.BarColumn(),
            bars.TaskProgressColumn(),
            bars.TimeRemainingColumn(elapsed_when_finished=True),
        )
        with bars.Progress(*columns, console=self.console, disable=not live, speed_estimate_period=600) as bar:
            task = bar.add_task(title, total=total, completed=int(done))
            began = logged = time.monotonic()

            def advance(amount: float) -> None:
                nonlocal logged
                bar.advance(task, amount)
                if not live and time.monotonic() - logged > LOG_SECONDS:  # a log file gets a line now and then
                    logged, state = time.monotonic(), bar.tasks[0]
                    left = (logged - began) * max(0, total - state.completed) / max(1, state.completed - done)
                    self.note(f"{title}: {state.percentage:.0f}%, {timedelta(seconds=round(left))} left")

            if not live:
                self.note(f"{title}: {done / total:.0%} done before" if done else title)
            yield advance
            bar.update(task, completed=total)
