"""Progress and time left, on standard error."""

import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich import progress as bars
from rich.console import Console

from lesion.core.progress import Progress
from lesion.core.text import printable

LOG_SECONDS = 30


class Pace:
    """Goes by the latter half of the time so far: a stage may begin with compiling, or with stored answers."""

    def __init__(self, total: float, done: float) -> None:
        self.total, self.done = total, done
        self.marks = deque([(0.0, done)])

    def left_after(self, amount: float, elapsed: float) -> timedelta | None:
        self.done += amount
        while len(self.marks) > 1 and self.marks[1][0] <= elapsed / 2:
            self.marks.popleft()
        then, before = self.marks[0]
        self.marks.append((elapsed, self.done))
        if self.done <= before:
            return None
        return timedelta(seconds=round((elapsed - then) * max(0, self.total - self.done) / (self.done - before)))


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
            bars.TextColumn("{task.fields[time]}", "progress.remaining"),
        )
        with bars.Progress(*columns, console=self.console, disable=not live) as bar:
            task, pace = bar.add_task(title, total=total, completed=int(done), time=""), Pace(total, done)
            began = logged = time.monotonic()

            def advance(amount: float) -> None:
                nonlocal logged
                if (left := pace.left_after(amount, time.monotonic() - began)) is None:
                    return
                bar.update(task, completed=pace.done, time=f"{left} left")
                if not live and time.monotonic() - logged > LOG_SECONDS:  # a log file gets a line now and then
                    logged = time.monotonic()
                    self.note(f"{title}: {bar.tasks[0].percentage:.0f}%, {left} left")

            if not live:
                self.note(f"{title}: {done / total:.0%} done before" if done else title)
            yield advance
            bar.update(task, completed=total, time=timedelta(seconds=round(time.monotonic() - began)))
