"""Runs passes, and lets several computations on one model share theirs.

Each computation is a greenlet that stops where it needs a pass. When all have stopped, their lanes
go through the weights together.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from contextvars import copy_context
from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch
from greenlet import getcurrent, greenlet

from ...models.driver import Driver, user_hooks
from ...models.fingerprint import switches
from ...models.loaded import Loaded
from ..state.state import State
from .lane import Lane, Thread
from .step import Outcome, Step

_WORKERS, _TOKENS, _LOGITS = 64, 2048, 2**26
"""The most that share a pass."""


def run(state: State, work: Mapping[str, Sequence[Thread]], store: bool) -> dict[str, Outcome]:
    """Processes each agent's threads. All read the state as it is now; none is changed yet."""
    lanes = [Lane(state, name, threads) for name, threads in work.items()]
    if state.plain:
        return {lane.name: Step([lane], True, store).run()[0] for lane in lanes}
    by_driver: dict[Driver, list[Lane]] = {}
    for lane in lanes:
        by_driver.setdefault(lane.model._driver, []).append(lane)
    worker, found = getcurrent(), dict[Lane, Outcome]()
    for driver, some in by_driver.items():
        outcomes = None
        if isinstance(worker, _Worker) and not _must_run_now(state):
            outcomes = worker.wait(_Request(some, store, driver))
        found |= dict(zip(some, outcomes or Step(some, False, store).run(), strict=True))
    return {lane.name: found[lane] for lane in lanes}


def _must_run_now(state: State) -> bool:
    """Another computation could change a user's function, or a tensor that is being trained."""
    changeable = (b.edge._holds_code or b.edge is not b.entered for b in state.edges)
    return state.grad or any(model._driver._attached for model in state.models) or any(changeable)


def may_wait(model: Loaded) -> bool:
    """Whether a call may leave its passes to be shared, so that it must not keep the model hooked.

    It may not if its computation has changed the model, as by turning an adapter off.
    """
    worker = getcurrent()
    return isinstance(worker, _Worker) and worker.stamps.get(model._driver) == _stamp(model)


def interleaved(models: Iterable[Loaded], calls: Iterable[Callable[[], Any]]) -> list[Any]:
    """The results of the calls. They take turns, each going on until it needs a model."""
    stamps, grad = {}, torch.is_grad_enabled()
    for model in {model._driver: model for model in models}.values():
        with model._driver.attached():
            is_plain = model._driver.plain
        if is_plain:
            return [call() for call in calls]
        stamps[model._driver] = _stamp(model)
    workers = [_Worker(call, stamps) for call in calls]
    fresh, waiting = iter(workers), list[_Worker]()
    try:
        while True:
            while sum(worker.load for worker in waiting) < 1 and (new := [*islice(fresh, 1)]):
                torch.set_grad_enabled(grad)
                waiting += filter(_Worker.resume, new)
            if not waiting:
                return [worker.result for worker in workers]
            batches, waiting = list(_batches(waiting)), []
            for batch in batches:
                answers = zip(batch, _shared([worker.request for worker in batch]), strict=True)
                waiting += [worker for worker, outcomes in answers if worker.resume(outcomes)]
    finally:
        for worker in filter(None, workers):  # A greenlet is true from its start to its end.
            worker.throw()
        torch.set_grad_enabled(grad)


@dataclass(frozen=True)
class _Request:
    lanes: list[Lane]
    store: bool
    driver: Driver


class _Worker(greenlet):
    request: _Request
    result: Any
    load: float
    """Its request as a share of what one pass holds."""

    def __init__(self, call: Callable[[], Any], stamps: Mapping[Driver, object]) -> None:
        super().__init__(call)
        self.stamps, self.gr_context = stamps, copy_context()

    def resume(self, *outcomes: list[Outcome] | None) -> bool:
        """Lets it go on. Returns whether it then waits again."""
        self.result = self.switch(*outcomes)
        return not self.dead

    def wait(self, request: _Request) -> list[Outcome] | None:
        lanes, grad = request.lanes, torch.is_grad_enabled()
        tokens = sum(lane.index.size for lane in lanes)
        logits = sum(t.reads * lane.model._vocabulary for lane in lanes for t in lane.threads)
        self.request, self.load = request, max(1 / _WORKERS, tokens / _TOKENS, logits / _LOGITS)
        outcomes = self.parent.switch()
        del self.request
        torch.set_grad_enabled(grad)
        return outcomes


def _batches(waiting: Sequence[_Worker]) -> Iterator[list[_Worker]]:
    kinds: dict[object, list[_Worker]] = {}
    for worker in waiting:
        kinds.setdefault((worker.request.driver, worker.request.store), []).append(worker)
    for workers in kinds.values():
        batch: list[_Worker] = []
        for worker in workers:
            if batch and sum(each.load for each in (*batch, worker)) > 1:
                yield batch
                batch = []
            batch.append(worker)
        yield batch


def _shared(requests: Sequence[_Request]) -> Sequence[list[Outcome] | None]:
    """None leaves a request to its own worker, so that a fault is raised where it belongs."""
    if len(requests) > 1:
        with suppress(Exception), torch.no_grad():
            lanes = [lane for request in requests for lane in request.lanes]
            outcomes = iter(Step(lanes, False, requests[0].store).run())
            return [list(islice(outcomes, len(request.lanes))) for request in requests]
    return [None] * len(requests)


def _stamp(model: Loaded) -> object:
    """All that a computation may change for a while, and that a pass depends on."""
    module = model._module
    edits = [weight.is_inference() or weight._version for weight in module.parameters()]
    modes = torch.is_inference_mode_enabled(), torch.is_autocast_enabled(model.device.type)
    return switches(module), edits, len(user_hooks(module)), modes
