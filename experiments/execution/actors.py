"""Workers as Ray actors: sent the study, checked against each other, and replaced when they die."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import ray
import torch
from ray import exceptions
from ray.util import remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from bridgelens import BridgelensError
from bridgelens.designs import Artifact

from ..store.manifest import Outline, changed_items, outlines
from ..utils.console import inform, warn
from ..utils.differences import bullets, differences
from . import places
from .cluster import Claim
from .job import Job
from .pool import Died, Outcome, Pool
from .worker import BatchResult, Placement, Worker, load

_MOST_FAILED_STARTS = 3


class _Actor:
    def start(self, job: Job, threads: int) -> Placement:
        self._threads = threads
        torch.set_num_threads(threads)
        study = job.study()
        stages = study.stages(job.protocol.n, job.protocol.seed)
        self._worker = Worker(study, stages, load(job.protocol, job.device))
        return replace(self._worker.setup(), stages=outlines(stages))

    def batch(self, *arguments: Any) -> BatchResult | None:
        torch.set_num_threads(self._threads)  # Calls come on either of two threads.
        return self._worker.batch(*arguments)

    def under_way(self) -> float:
        return self._worker.under_way()


class Actors(Pool):
    """No worker is given a batch before it has shown that it holds what the first one does."""

    def __init__(
        self, job: Job, claims: Sequence[Claim], outline: Sequence[Outline], progress: bool
    ) -> None:
        self._job, self._claims, self._outline, self._progress = job, claims, outline, progress
        self._class = ray.remote(max_concurrency=2)(_Actor)  # a batch, and how far it is
        self._places: dict[int, Any] = {}
        self._actors: dict[int, Any] = {}
        self._calls: dict[int, Any] = {}
        self._starting: set[int] = set()
        self._failed_starts: Counter[int] = Counter()
        self._setups: dict[int, Placement] = {}

    def start(self) -> None:
        places.patience()  # A bad value is refused now, and not when the last node has gone.
        found = places.free_now(self._claims) or places.wait_for_room(self._claims)
        self._places = dict(enumerate(found))
        if len(found) < len(self._claims):
            warn(f"Ray has room for {len(found)} of {len(self._claims)} workers now.")
        inform(f"Loading {self._job.protocol.model} on {len(found)} Ray worker(s)", self._progress)
        for worker in self._places:
            self._hire(worker)
        while self._starting:
            self.wait()
        first = next(iter(self._setups.values()))
        # One that lost its node while it loaded is given no batch, but keeps its number.
        self.setups = [self._setups.get(worker, first) for worker in range(len(found))]
        inform(
            f"Every worker holds the weights {first.weights!s:.12}, in {first.dtype} on "
            f"{first.device.partition(':')[0]}",
            self._progress,
        )

    def stop(self) -> None:
        for worker in list(self._places):
            self._dismiss(worker)

    def idle(self) -> list[int]:
        return [worker for worker in self._actors if worker not in self._calls]

    def submit(
        self, worker: int, stage: int, picked: Sequence[int], artifacts: Mapping[str, Artifact]
    ) -> None:
        self._calls[worker] = self._actors[worker].batch.remote(stage, picked, artifacts)

    def wait(self) -> dict[int, Outcome]:
        while True:
            if lost := [w for w in self._starting if places.is_lost(self._places[w])]:
                self._move(lost[0])
                return {}
            if ended := ray.wait(list(self._calls.values()), timeout=1)[0]:
                break
        worker = next(worker for worker, call in self._calls.items() if call == ended[0])
        ready = self._calls.pop(worker)
        was_starting = worker in self._starting
        try:
            result = ray.get(ready)
        except exceptions.RayTaskError as error:
            if isinstance(error.cause, BridgelensError):
                raise BridgelensError(str(error.cause)) from None
            raise
        except exceptions.RayError as error:  # Ray lost the worker, its node or its result.
            result = Died(" ".join(str(error).split())[:500])
            self._replace(worker, result)
        else:
            if was_starting:
                self._admit(worker, result)
        return {} if was_starting else {worker: result}

    def under_way(self) -> float:
        actors, calls = self._actors.copy(), self._calls.copy()
        busy = [actors[worker] for worker in (actors.keys() & calls) - self._starting.copy()]
        try:
            return sum(ray.get([actor.under_way.remote() for actor in busy], timeout=1))
        except exceptions.RayError:  # `wait` deals with a worker that has died.
            return 0

    def _hire(self, worker: int) -> None:
        place = self._places[worker]
        if less := places.shortfall(self._claims[worker], place):
            warn(f"Worker {worker + 1} gets {less} that it would have on a free Ray.")
        cores, gpus = (int(place.bundle_specs[0].get(kind, 0)) for kind in ("CPU", "GPU"))
        job = replace(self._job, device=self._job.device or ("cuda" if gpus else None))
        there = PlacementGroupSchedulingStrategy(place)
        options = self._class.options(num_cpus=cores, num_gpus=gpus, scheduling_strategy=there)
        self._actors[worker] = actor = options.remote()
        self._calls[worker] = actor.start.remote(job, cores)
        self._starting.add(worker)

    def _dismiss(self, worker: int) -> None:
        if actor := self._actors.pop(worker, None):
            ray.kill(actor)
        remove_placement_group(self._places.pop(worker))
        self._calls.pop(worker, None)
        self._starting.discard(worker)

    def _move(self, worker: int) -> None:
        """Finds room for a worker whose node has gone. Only the last worker waits for it."""
        self._dismiss(worker)
        claim = self._claims[worker]
        if (found := places.free_now([claim])) or not self._actors:
            self._places[worker] = (found or places.wait_for_room([claim]))[0]
            self._hire(worker)
        else:
            warn(
                f"Worker {worker + 1} has lost its node, and no other has room. Going on with "
                f"{len(self._actors)}."
            )

    def _replace(self, worker: int, death: Died) -> None:
        self._failed_starts[worker] += worker in self._starting
        if self._failed_starts[worker] >= _MOST_FAILED_STARTS:
            raise BridgelensError(
                f"A worker died {_MOST_FAILED_STARTS} times while loading the model. If memory is "
                f"short, lower --workers. Ray says: {death.reason}"
            )
        warn(f"Worker {worker + 1} died. Another takes its place.")
        ray.kill(self._actors[worker])
        self._hire(worker)

    def _admit(self, worker: int, setup: Placement) -> None:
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
