"""A run's progress: a bar with the time left, or in a log file a line now and then."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from bridgelens.designs import Stage
from bridgelens.utils.progress import SECONDS_BETWEEN_LOG_LINES

from ..utils.console import inform

SECONDS_BETWEEN_LOOKS = 0.5


class Clock:
    """The time that a whole run has left, if each of its stages states its cost.

    It supposes that no later stage is cut short, so it is an upper estimate.
    """

    def __init__(self, stages: Sequence[Stage], runs_after: int) -> None:
        self._stages, self._started = stages, time.monotonic()
        self._whole = [stage.cost * len(stage.items) for stage in stages]
        self._later = runs_after * sum(self._whole)
        self._spent = self._left = self._item = self._seconds = 0.0

    def reach(self, stage: int, done: int) -> None:
        """The run goes on after so many items of a stage."""
        self._item = self._stages[stage].cost
        self._left = sum(self._whole[stage:]) - done * self._item + self._later

    def advance(self, items: int) -> None:
        self._left -= items * self._item
        self._spent += items * self._item
        self._seconds = time.monotonic() - self._started

    def __str__(self) -> str:
        if not (self._spent and self._left > 0 and all(stage.cost for stage in self._stages)):
            return ""
        minutes = math.ceil(self._left * self._seconds / self._spent / 60)
        return f"; up to about {minutes} min left in all"


class Bar:
    """Within a batch it counts tokens, and moves by what an item has cost so far."""

    def __init__(self, name: str, total: int, left: int, clock: Clock) -> None:
        self._name, self._total, self._left, self._clock = name, total, left, clock
        self._started, self._reached = time.monotonic(), 0.0
        self._finished = (0, 0)
        """The items and tokens of the batches that have ended. Another thread reads the pair."""

    def advance(self, items: int, tokens: int) -> None:
        """A batch has ended."""
        self._clock.advance(items)
        self._finished = self._finished[0] + items, self._finished[1] + tokens

    def status(self, under_way: float) -> tuple[float, str]:
        """The items that are done, and the same in words, given the unfinished batches' tokens."""
        (items, tokens), seconds = self._finished, time.monotonic() - self._started
        words = f"{tokens + under_way:,.0f} tokens read"
        if items == self._left:
            self._reached, words = items, f"{timedelta(seconds=round(seconds))} taken"
        elif items:
            guess = items * (1 + under_way / tokens) if tokens else items
            self._reached = max(self._reached, min(guess, self._left - 0.01))
            to_go = timedelta(seconds=round(seconds * (self._left / self._reached - 1)))
            words = f"{to_go} left, {words}"
        done = self._total - self._left + self._reached
        return done, f"{self._name}: {int(done)}/{self._total}, {words}{self._clock}"

    @contextmanager
    def show(self, under_way: Callable[[], float]) -> Iterator[None]:
        """Show the status from another thread for as long as the block lasts."""
        console, ended = Console(stderr=True), threading.Event()
        is_drawn = console.is_interactive or console.is_jupyter
        columns = BarColumn(), TextColumn("{task.description}", markup=False)
        bar = Progress(*columns, console=console, refresh_per_second=2)
        task = bar.add_task(self._name, total=self._total)

        def watch() -> None:
            is_over, pause = False, SECONDS_BETWEEN_LOOKS if is_drawn else SECONDS_BETWEEN_LOG_LINES
            while not is_over:
                is_over = ended.wait(pause)
                done, words = self.status(0 if is_over else under_way())
                bar.update(task, completed=done, description=words)
                inform(words, not is_drawn)

        watcher = threading.Thread(target=watch, daemon=True)
        with bar if is_drawn else nullcontext():
            watcher.start()
            try:
                yield
            finally:
                ended.set()
                watcher.join()
