"""Workers as the driver sees them, and the pool of one that lives in the driver's own process."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from bridgelens.designs import Artifact

from .worker import BatchResult, Placement, Worker


@dataclass(frozen=True)
class Died:
    reason: str


Outcome = BatchResult | Died | None
"""None means that memory ran out."""


class Pool(ABC):
    """Workers that hold the same model. Each has a number, and takes one batch at a time."""

    setups: list[Placement]

    @abstractmethod
    def idle(self) -> list[int]: ...

    @abstractmethod
    def submit(
        self, worker: int, stage: int, picked: Sequence[int], artifacts: Mapping[str, Artifact]
    ) -> None: ...

    @abstractmethod
    def wait(self) -> dict[int, Outcome]:
        """Wait until a batch ends or a new worker is ready. Gives the batches that ended."""

    @abstractmethod
    def under_way(self) -> float:
        """The tokens that unfinished batches have read. Another thread may ask."""


class OwnProcess(Pool):
    def __init__(self, worker: Worker) -> None:
        self._worker, self.setups = worker, [worker.setup()]

    def idle(self) -> list[int]:
        return [0]

    def submit(
        self, worker: int, stage: int, picked: Sequence[int], artifacts: Mapping[str, Artifact]
    ) -> None:
        self._next = partial(self._worker.batch, stage, picked, artifacts)

    def wait(self) -> dict[int, Outcome]:
        return {0: self._next()}

    def under_way(self) -> float:
        return self._worker.under_way()
