"""An nnsight trace around a whole call."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from nnsight.intervention.envoy import Envoy
from nnsight.intervention.tracer import InterleavingTracer
from torch import nn

from ...models.assignment import Models
from .hook_points import HookPoints


class Trace:
    """Wrapping a module lasts for good, so each trace wraps hook points of its own.

    They join the interleaver of the user's nnsight model, if there is one, so that its module
    paths work in the same trace.
    """

    def __init__(self, models: Models) -> None:
        self.running = False
        self._models = models
        shared = next((m._envoy.interleaver for m in models if m._envoy is not None), None)
        self._envoy = Envoy(nn.Module(), path="context", interleaver=shared)
        self._agents: dict[str, Any] = {}

    def envoy(self, agent: str) -> Any:
        if agent not in self._agents:
            points = HookPoints(self._models.sites(agent))
            self._agents[agent] = Envoy(points, agent, interleaver=self._envoy.interleaver)
        return self._agents[agent]

    def root(self, agent: str) -> HookPoints:
        return self.envoy(agent)._module

    def around(self, call: Callable[[], object]) -> Any:
        def run(_: object) -> object:
            self.running = True
            try:
                return call()
            finally:
                self.running = False

        tracer = _Tracer(self._envoy, run, True)  # nnsight starts a trace only if it has an input.
        tracer.agents = self.envoy
        return tracer


class _Tracer(InterleavingTracer):
    agents: Callable[[str], Any]

    def __getitem__(self, agent: str) -> Any:
        return self.agents(agent)
