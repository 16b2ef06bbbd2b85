"""Workers as the driver sees them, and the pool of one that lives in the driver's own process."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec

import bridgelens as bl
from bridgelens.designs import Artifact, Stage

from ..manifest import Outline
from ..protocol import Plan
from ..terminal import Logger
from .resources import Resources
from .worker import Batch, Setup, Worker, load


@dataclass(frozen=True)
class Died:
    reason: str


Outcome = Batch | Died | None
"""None means that memory ran out."""


class Pool(ABC):
    """Workers that hold the same model. Each has a number, and takes one batch at a time."""

    setups: list[Setup]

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


@contextmanager
def opened(
    plan: Plan,
    stages: Sequence[Stage],
    outline: Sequence[Outline],
    resources: Resources,
    model: bl.Model | None,
    logger: Logger,
) -> Iterator[Pool]:
    """The pool that `resources` ask for, with its model loaded."""
    if not resources.uses_ray:
        if model is None:
            logger.say(f"Loading {plan.protocol.model}")
            model = load(plan.protocol, resources.device)
        else:
            model = model._prompted(plan.protocol.chat_template_kwargs, plan.protocol.date)
        yield OwnProcess(Worker(plan.study, stages, model))
        return
    if find_spec("ray") is None:
        raise bl.BridgelensError(
            "--workers and --ray need the extra bridgelens[ray]. In a clone, install it with "
            "pip install '.[ray]'."
        )

    from .actors import Actors
    from .cluster import connected
    from .job import Job

    job = Job.of(plan, resources.device)
    with connected(resources, logger) as claims:
        actors = Actors(job, claims, outline, logger)
        try:
            actors.start()
            yield actors
        finally:
            actors.stop()
