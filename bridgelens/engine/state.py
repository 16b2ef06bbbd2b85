"""Everything in a context. A call works on a copy, which the context takes up only on success."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field, replace

import numpy as np

from ..edges import Inject, Splice
from ..errors import BridgelensError, suggestion
from ..graph import Graph
from ..models.model import Model
from .binding import Bound, bind, edge_rows
from .memory import Agent, Kept, PerRow
from .observers import Observers


@dataclass
class State:
    model: Model
    observers: Observers
    rows: int = 1
    agents: dict[str, Agent] = field(default_factory=dict)
    edges: list[Bound] = field(default_factory=list)
    starts: dict[str, PerRow] = field(default_factory=dict)
    """The clock of a call. An agent's token `starts[agent] + t` is processed at tick t, and sees
    the tokens of a live source that come before `starts[source] + t`."""

    def copy(self) -> State:
        return replace(
            self, agents=dict(self.agents), edges=list(self.edges), starts=dict(self.starts)
        )

    def agent(self, name: str) -> Agent:
        if not isinstance(name, str) or name not in self.agents:
            fed = ", ".join(map(repr, self.agents)) or "none"
            raise BridgelensError(
                f"There is no agent {name!r}.{suggestion(name, self.agents)} Feeding a name "
                f"creates the agent; fed so far: {fed}."
            )
        return self.agents[name]

    def ready(self, name: str | None) -> bool:
        """Whether an agent can be read in this call: its first input is in its memory."""
        return name in self.starts and bool(self.starts[name].all())

    def spread(self, counts: Iterable[int], what: str) -> None:
        """Makes room for that many rows. One row broadcasts against many."""
        for count in counts:
            if count in (1, self.rows):
                continue
            if self.rows > 1:
                raise BridgelensError(
                    f"{what} has {count} rows where the rest has {self.rows}. Give {self.rows} "
                    "rows, or one for all."
                )
            self.rows = count
            self.agents = {name: agent.broadcast(count) for name, agent in self.agents.items()}
            self.edges = [bound.broadcast(count) for bound in self.edges]

    def enter(self, graph: Graph) -> None:
        """Changes the graph. An edge or link that is in both graphs keeps its state."""
        sites = self.model._driver.sites
        pieces = {name: len(agent.histories[0]) for name, agent in self.agents.items()}
        old, self.edges = self.edges, []
        for edge in graph:
            bound = bind(edge, sites, pieces)
            if isinstance(edge, Splice):
                if same := next((b for b in old if _link(b.edge) == _link(edge)), None):
                    bound = replace(bound, since=same.since, shift=same.shift)
            elif same := next((b for b in old if b.edge == edge), None):
                bound = same
                old = [b for b in old if b is not same]
            self.edges.append(bound)
        for bound in list(self.edges):
            self.spread(edge_rows(bound, sites), str(bound.edge))

    def start_clock(self) -> None:
        self.starts = {}
        for name in self.agents:
            self.catch_up(name)

    def catch_up(self, name: str) -> None:
        """Counts all that an agent holds as from before this call's first tick."""
        agent = self.agents[name]
        self.starts[name] = agent.lengths
        rows = np.arange(self.rows)
        for number, bound in enumerate(self.edges):
            if isinstance(bound.edge, Inject) and bound.source == name and agent.last:
                kept = {
                    site: (Kept(rows, agent.lengths - 1, agent.last[site], rows * 0),)
                    for site in bound.sites.values()
                }
                self.edges[number] = replace(bound, kept=kept)


def _link(edge: object) -> tuple[str, str, str] | None:
    return (edge.source, edge.target, edge.place) if isinstance(edge, Splice) else None
