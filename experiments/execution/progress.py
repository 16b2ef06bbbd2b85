"""A run's progress: a bar with the time left, or in a log file a line now and then."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from bridgelens.designs import Stage
from bridgelens.utils.progress import SECONDS_BETWEEN_LOG_LINES

from ..utils.console import Logger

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

    def __init__(self, logger: Logger, name: str, total: int, left: int, clock: Clock) -> None:
        self._clock = clock
        self._logger, self._name, self._total, self._done = logger, name, total, total - left
        self._items = self._tokens = 0
        self._logged, self._lock = time.monotonic(), threading.Lock()
        console = Console(stderr=True)
        self._drawn = console.is_interactive or console.is_jupyter
        self._bar = Progress(
            *(TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn()),
            TimeRemainingColumn(elapsed_when_finished=True),
            TextColumn("{task.fields[suffix]}"),
            console=console,
            refresh_per_second=2,
            speed_estimate_period=float("inf"),  # one batch can outlast any window
        )
        self._task = self._bar.add_task(name, total=total, completed=self._done, suffix="left")
        self._bar.advance(self._task, 0)  # the speed is measured from the first sample on

    @contextmanager
    def shown(self, under_way: Callable[[], float]) -> Iterator[Bar]:
        """`under_way` gives the tokens that unfinished batches have read."""
        if self._logger.quiet or self._done == self._total:
            yield self
            return
        ended = threading.Event()

        def watch() -> None:
            while not ended.wait(SECONDS_BETWEEN_LOOKS):
                self._show(under_way())

        watcher = threading.Thread(target=watch, daemon=True)
        with self._bar if self._drawn else nullcontext():
            watcher.start()
            try:
                yield self
            finally:
                ended.set()
                watcher.join()

    def advance(self, items: int, tokens: int) -> None:
        """A batch has ended."""
        with self._lock:
            is_first = not self._items
            self._done += items
            self._items += items
            self._tokens += tokens
            self._clock.advance(items)
        self._show(0, at_once=is_first)

    def _show(self, tokens: float, at_once: bool = False) -> None:
        with self._lock:
            state = self._bar.tasks[0]
            if state.finished:
                return
            finished = self._done == self._total
            guess = self._done + (tokens * self._items / self._tokens if self._tokens else 0)
            reached = self._total if finished else min(guess, self._total - 0.01)
            if reached > state.completed:  # Idle samples would push the start out of rich's window.
                self._bar.advance(self._task, reached - state.completed)
            if finished:
                self._bar.update(self._task, completed=self._total)
            read = f"{self._tokens + tokens:,.0f} tokens read"
            suffix = "taken" if finished else f"left, {read}"
            self._bar.update(self._task, suffix=f"{suffix}{self._clock}")
            due = finished or at_once or time.monotonic() > self._logged + SECONDS_BETWEEN_LOG_LINES
            if due and not self._drawn:
                self._logged = time.monotonic()
                seconds = state.elapsed if finished else state.time_remaining
                clock = f"{timedelta(seconds=round(seconds or 0))} {state.fields['suffix']}"
                news = read if seconds is None else clock
                self._logger.say(f"{self._name}: {int(state.completed)}/{self._total}, {news}")
