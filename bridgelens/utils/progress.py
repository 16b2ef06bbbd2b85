"""A progress bar for long calls."""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import TypeVar

from rich.console import Console
from rich.progress import track

SECONDS_BETWEEN_LOG_LINES = 20

Item = TypeVar("Item")


def tracked(items: Sequence[Item], doing: str, shown: bool) -> Iterator[Item]:
    """A log file, in which no bar is drawn until the end, gets a line now and then."""
    console = Console(stderr=True)
    logs = shown and not (console.is_interactive or console.is_jupyter)
    start = logged = time.monotonic()
    for done, item in enumerate(track(items, doing, console=console, disable=not shown)):
        if logs and done and (now := time.monotonic()) > logged + SECONDS_BETWEEN_LOG_LINES:
            logged, left = now, timedelta(seconds=round((now - start) * (len(items) / done - 1)))
            console.out(f"{doing}: {done}/{len(items)}, {left} left")
        yield item
