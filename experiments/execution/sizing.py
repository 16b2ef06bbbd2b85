"""How many items a worker's next batch gets."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from bridgelens.designs import Stage

from .worker import Placement

SHARE_OF_FREE_MEMORY = 0.8
ASSUMED_TOKENS = 8192
"""What an item is taken to hold in memory until a batch has been measured."""
LONGEST_SECONDS = 120
"""Batches stop growing here, since a crash loses those under way."""
GROWTH = 4


@dataclass
class Sizer:
    """One worker's batch size in one stage."""

    size: int
    most: int
    budget: int | None = None
    """In bytes. Without one, the size changes only when memory runs out."""
    _items: int = 0
    _peak: int = 1

    def record_batch(self, items: int, peak_bytes: int, seconds: float) -> None:
        if self.budget is None:
            return
        # Allocators keep what the largest batch took, so a smaller one after it says nothing new.
        self._items, self._peak = max(self._items, items), max(self._peak, peak_bytes)
        timely = max(self.size, int(LONGEST_SECONDS * items / max(seconds, 1e-9)))
        fitting = self.budget * self._items // self._peak
        self.size = max(1, min(self.most, fitting, timely, max(self.size, GROWTH * items)))

    def halve(self, items: int) -> None:
        """A batch of this many was too large."""
        self.size = self.most = max(1, min(self.size, items // 2))


def sizers(
    stage: Stage, left: int, setups: Sequence[Placement], batch_size: int | None, budget: int | None
) -> list[Sizer]:
    """On a CPU a stage's own size is the most, as more gains little. On a GPU it is the start."""
    if batch_size is not None:
        return [Sizer(batch_size, batch_size) for _ in setups]
    fair = max(1, math.ceil(left / len(setups)))  # so that no worker is left without
    made = []
    for setup in setups:
        on_gpu = setup.device.startswith("cuda")
        sharers = [setup] if on_gpu else [other for other in setups if other.host == setup.host]
        free = min(other.free_bytes for other in sharers) // len(sharers)
        room = budget or int(SHARE_OF_FREE_MEMORY * free)
        most = fair if on_gpu else min(fair, stage.batch_size)
        first = min(most, stage.batch_size, room // (ASSUMED_TOKENS * setup.token_bytes))
        made.append(Sizer(max(1, first), most, room))
    return made
