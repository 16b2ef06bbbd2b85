"""The hooks and the trace that a user has put on a context."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Container, Iterator
from functools import partial
from typing import Any

from torch import Tensor

from ...models.assignment import Models
from ...models.sites import on_demand


class Observers:
    """One context's hook points. Made on first use, as TransformerLens is slow to import."""

    def __init__(self, models: Models, grad: bool = False) -> None:
        self._models, self._grad = models, grad
        self._roots: dict[str, Any] = {}
        self._of_edges: dict[tuple[str, str], Any] = {}
        """The points that `Hook` edges get. Making a whole root would take as long as a pass."""
        self.trace: Any = None

    def root(self, agent: str) -> Any:
        if agent not in self._roots:
            from .hook_points import HookPoints

            self._roots[agent] = HookPoints(self._models.sites(agent), self._grad)
        return self._roots[agent]

    def agents_with_hooks(self) -> list[str]:
        """The agents that have hooks."""
        return [agent for agent, root in self._roots.items() if any(root.points_with_hooks())]

    def forward_hooks(self, agent: str) -> dict[object, str]:
        """A name for each, by a key that is the same in a fork."""
        found = self._roots[agent].forward_hooks() if agent in self._roots else ()
        return {(site, id(hook)): f"The hook at {site}" for site, hook in found}

    def fork(self, grad: bool) -> Observers:
        """The same hooks, on hook points of its own."""
        fork = Observers(self._models, grad)
        fork.trace = self.trace
        for agent in self.agents_with_hooks():
            self._roots[agent].copy_to(fork.root(agent))
        return fork

    @property
    def active(self) -> bool:
        return self._tracing or bool(self.agents_with_hooks())

    def points(self, agent: str, named: Container[str]) -> Iterator[tuple[str, Any]]:
        """The hook points to call in a pass of `agent`, each with its site.

        Of the sites that are installed on demand, a trace gets those that an edge has `named`.
        """
        if agent in self._roots:
            yield from self._roots[agent].points_with_hooks()
        if self.trace and self._tracing:
            for site, point in self.trace.root(agent).points.items():
                if site in named or not on_demand(site):
                    yield site, point

    def for_edge(
        self, agent: str, site: str, fn: Callable[..., object]
    ) -> tuple[Any, Callable[[Tensor], object]]:
        """The hook point of a `Hook` edge, and its function with that point filled in."""
        from .hook_points import named_point

        point = self._of_edges.get((agent, site)) or named_point(site)
        self._of_edges[agent, site] = point
        try:
            named = "hook" in inspect.signature(fn).parameters
        except ValueError:
            named = False
        return point, partial(fn, hook=point) if named else lambda x: fn(x, point)

    @property
    def _tracing(self) -> bool:
        return self.trace is not None and self.trace.running
