"""A progress bar for long calls."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TypeVar

from rich.console import Console
from rich.progress import track

Item = TypeVar("Item")


def tracked(items: Sequence[Item], doing: str, shown: bool) -> Iterable[Item]:
    return track(items, doing, console=Console(stderr=True), disable=not shown)
