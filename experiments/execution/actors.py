"""Workers as Ray actors: sent the study, checked against each other, and replaced when they die."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import ray
import torch
from ray import exceptions

from bridgelens import BridgelensError
from bridgelens.designs import Artifact

from ..differences import bullets, differences
from ..manifest import Outline, changed_items, outlines
from ..terminal import Logger
from .cluster import Claim
from .job import Job
from .pool import Died, Outcome, Pool
from .worker import Batch, Setup, Worker, load

_DEATHS = (exceptions.RayActorError, exceptions.OutOfMemoryError, exceptions.ObjectLostError)
_MOST_FAILED_STARTS = 3


class _Actor:
    def start(self, job: Job, threads: int) -> Setup:
        self._threads = threads
        torch.set_num_threads(threads)
        study = job.study()
        stages = study.stages(job.protocol.n, job.protocol.seed)
        self._worker = Worker(study, stages, load(job.protocol, job.device))
        return replace(self._worker.setup(), stages=outlines(stages))

    def batch(self, *arguments: Any) -> Batch | None:
        torch.set_num_threads(self._threads)  # Calls come on either of two threads.
        return self._worker.batch(*arguments)

    def under_way(self) -> float:
        return self._worker.under_way()


class Actors(Pool):
    """No worker is given a batch before it has shown that it holds what the first one does."""

    def __init__(
        self, job: Job, claims: Sequence[Claim], outline: Sequence[Outline], logger: Logger
    ) -> None:
        self._job, self._claims, self._outline, self._logger = job, claims, outline, logger
        self._class = ray.remote(max_concurrency=2)(_Actor)  # a batch, and how far it is
        self._actors: dict[int, Any] = {}
        self._calls: dict[int, Any] = {}
        self._starting: set[int] = set()
        self._failed_starts: Counter[int] = Counter()
        self._setups: dict[int, Setup] = {}

    def start(self) -> None:
        count = len(self._claims)
        self._logger.say(f"Loading {self._job.protocol.model} on {count} Ray worker(s)")
        for worker in range(count):
            self._hire(worker)
        while self._starting:
            self.wait()
        self.setups = [self._setups[worker] for worker in range(count)]
        first = self.setups[0]
        self._logger.say(f"Every worker holds the weights {first.weights!s:.12}, in {first.dtype}")

    def stop(self) -> None:
        for actor in self._actors.values():
            ray.kill(actor)

    def idle(self) -> list[int]:
        return [worker for worker in self._actors if worker not in self._calls]

    def submit(
        self, worker: int, stage: int, picked: Sequence[int], artifacts: Mapping[str, Artifact]
    ) -> None:
        self._calls[worker] = self._actors[worker].batch.remote(stage, picked, artifacts)

    def wait(self) -> dict[int, Outcome]:
        (ready,), _ = ray.wait(list(self._calls.values()))
        worker = next(worker for worker, call in self._calls.items() if call == ready)
        del self._calls[worker]
        was_starting = worker in self._starting
        try:
            result = ray.get(ready)
        except exceptions.RayTaskError as error:
            if isinstance(error.cause, BridgelensError):
                raise BridgelensError(str(error.cause)) from None
            raise
        except _DEATHS as error:
            result = Died(" ".join(str(error).split())[:500])
            self._replace(worker, result)
        else:
            if was_starting:
                self._admit(worker, result)
        return {} if was_starting else {worker: result}

    def under_way(self) -> float:
        busy = [
            self._actors[worker] for worker in self._calls.copy().keys() - self._starting.copy()
        ]
        try:
            return sum(ray.get([actor.under_way.remote() for actor in busy], timeout=1))
        except exceptions.RayError:  # `wait` deals with a worker that has died.
            return 0

    def _hire(self, worker: int) -> None:
        claim = self._claims[worker]
        device = self._job.device or ("cuda" if claim.get("num_gpus") else None)
        self._actors[worker] = actor = self._class.options(**claim).remote()
        self._calls[worker] = actor.start.remote(
            replace(self._job, device=device), claim["num_cpus"]
        )
        self._starting.add(worker)

    def _replace(self, worker: int, death: Died) -> None:
        self._failed_starts[worker] += worker in self._starting
        if self._failed_starts[worker] >= _MOST_FAILED_STARTS:
            raise BridgelensError(
                f"A worker died {_MOST_FAILED_STARTS} times while loading the model. If memory is "
                f"short, lower --workers. Ray says: {death.reason}"
            )
        self._logger.warn(f"Worker {worker + 1} died. Another takes its place.")
        ray.kill(self._actors[worker])
        self._hire(worker)

    def _admit(self, worker: int, setup: Setup) -> None:
        first = next(iter(self._setups.values()), setup)
        changes = differences(first.loaded() | first.versions, setup.loaded() | setup.versions)
        changes += changed_items(self._outline, setup.stages)
        if setup.code_hash not in (None, self._job.code_hash):
            changes.append("the study's code")
        if changes:
            raise BridgelensError(
                f"The worker on {setup.host} differs from the rest of the run in:{bullets(changes)}"
                "\nGive every machine the same files and versions, name --dtype and --revision, "
                "and draw a study's items from its seed alone."
            )
        self._setups[worker] = setup
        self._starting.remove(worker)
        del self._failed_starts[worker]
        # A branch on the hub may move on before a replacement loads it.
        pinned = self._job.protocol.model_copy(update={"revision": setup.revision})
        self._job = replace(self._job, protocol=pinned)
