"""Everything in a context. A call works on a copy, which the context takes up only on success."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from torch import Tensor

from ...errors import BridgelensError, suggestion
from ...models.assignment import Models
from ...models.loaded import Loaded
from ...models.sites import Sites
from ..watching.observers import Observers
from .edge import Edge, EdgeState, Recorder, Rewriter
from .gradients import Gradients
from .kv_cache import Agent, History, Kept, PerRow


@dataclass(frozen=True)
class Listener:
    """Gets the logits after every token that one agent reads in a call."""

    agent: str
    columns: int
    """The most tokens of a row that one pass may read."""
    hear: Callable[[Tensor, list[tuple[int, History, range, np.ndarray]]], None]
    """Takes a pass's logits, and each row with its history, its new tokens and their logits."""


@dataclass
class State:
    models: Models
    observers: Observers
    rows: int = 1
    agents: dict[str, Agent] = field(default_factory=dict)
    edges: list[EdgeState] = field(default_factory=list)
    starts: dict[str, PerRow] = field(default_factory=dict)
    """The clock of a call. An agent's token `starts[agent] + t` is processed at step t, and sees
    the tokens of a live source that come before `starts[source] + t`."""
    grad: bool = False
    written: frozenset[tuple[str, str]] = frozenset()
    """Each agent and site at which an edge of this graph or an earlier one writes."""
    listener: Listener | None = None
    depth: int | None = None
    """If given, passes end after so many layers."""
    gradients: Gradients = field(default_factory=Gradients)
    owner: object = field(default_factory=object)
    """Stands for the context, as opposed to its forks."""
    call: object = None
    """Stands for the call in progress."""
    weights: list[object] = field(default_factory=list)
    """The version of each model with which the agents' keys and values were computed."""
    allow_other_weights: bool = False

    @classmethod
    def on(cls, given: Loaded | Mapping[str, Loaded], grad: bool = False) -> State:
        models = Models(given)
        return cls(models, Observers(models, grad), grad=grad)

    def copy(self) -> State:
        return replace(
            self, agents=dict(self.agents), edges=list(self.edges), starts=dict(self.starts)
        )

    def fork(self, grad: bool) -> State:
        has_gradients = self.grad or self.gradients.parent
        fork = self.copy()
        fork.grad, fork.owner, fork.observers = grad, object(), self.observers.fork(grad)
        fork.gradients = Gradients(self.gradients if has_gradients else None)
        return fork

    def agent(self, name: str) -> Agent:
        if not isinstance(name, str) or name not in self.agents:
            fed = ", ".join(map(repr, self.agents)) or "none"
            raise BridgelensError(
                f"There is no agent {name!r}.{suggestion(name, self.agents)} Feeding a name "
                f"creates the agent; fed so far: {fed}."
            )
        return self.agents[name]

    def ready(self, name: str | None) -> bool:
        """Whether an agent can be read in this call: its first input is in its KV cache."""
        return name in self.starts and bool(self.starts[name].all())

    def spread(self, counts: Iterable[int], what: object) -> None:
        """Makes room for that many rows. One row broadcasts against many."""
        for count in counts:
            if count in (1, self.rows):
                continue
            if self.rows > 1:
                raise BridgelensError(
                    f"{what} has {count} rows where the rest has {self.rows}. Give {self.rows} "
                    "rows, or one for all. An edge with a vector or a gain for each row counts too."
                )
            self.rows = count
            self.agents = {name: agent.broadcast(count) for name, agent in self.agents.items()}
            self.edges = [bound.broadcast(count) for bound in self.edges]

    def acting(self, role: type[Edge], target: str | None = None) -> list[EdgeState]:
        """The edges in a role, on one agent or on any."""
        return [b for b in self.edges if isinstance(b.edge, role) and target in (None, b.target)]

    def drop(self, bounds: Iterable[EdgeState]) -> None:
        dropped = set(bounds)
        self.edges = [bound for bound in self.edges if bound not in dropped]

    def update(self, bound: EdgeState, new: EdgeState) -> None:
        self.edges[self.edges.index(bound)] = new

    def keep(self, number: int, site: str, kept: Kept) -> None:
        """Adds activations to what the edge with this number has kept."""
        bound = self.edges[number]
        more = {site: (*bound.kept.get(site, ()), kept)}
        self.edges[number] = replace(bound, kept={**bound.kept, **more})

    @property
    def plain(self) -> bool:
        """Whether users' code runs in the passes, and so must see ordinary tensors."""
        watched = any(model._backend.plain for model in self.models) or self.observers.active
        return watched or any(bound.edge._plain for bound in self.edges)

    def enter(self, edges: Iterable[Edge]) -> None:
        """Changes the graph. An edge or link that is in both graphs keeps its state."""
        chunks = {name: len(agent.histories[0]) for name, agent in self.agents.items()}
        earlier: dict[Hashable, list[EdgeState]] = {}
        for bound in self.edges:
            earlier.setdefault(bound.edge._resume_key, []).append(bound)
        edges, extended = list(edges), dict[str, Sites]()
        for edge in (edge for edge in edges if type(edge)._extend is not Edge._extend):
            with edge._prefix_errors():
                sites = extended.get(edge._target) or self.models[edge._target]._backend.sites
                extended[edge._target] = edge._extend(sites)
        self.edges = [edge._bind(self.models, chunks, extended) for edge in edges]
        if earlier:
            self.edges = [
                b.edge._resume(b, earlier.get(b.edge._resume_key, [])) for b in self.edges
            ]
        self._require_fit()
        self.written |= {
            (b.target, s) for b in self.edges if b.edge._role == "edit" for s in b.sites
        }
        for bound in list(self.edges):
            self.spread(bound.edge._rows(bound), bound.edge)

    def check_weights(self) -> None:
        """Refuses weights other than those that the KV caches, or a trained edge, come from."""
        self.models.require_unchanged()
        if (now := [model._version for model in self.models]) == self.weights:
            return
        if self.agents and not self.allow_other_weights:
            raise BridgelensError(
                "The model's weights, adapters or config have changed since this context was fed, "
                "so its KV cache comes from another model. Feed a new context while the change is "
                "in place. If you mean to mix the two, use ctx.fork(allow_other_weights=True)."
            )
        if self.weights:
            self._require_fit()
        self.weights = now

    def _require_fit(self) -> None:
        or_else = " To use it here anyway, give bl.Context or fork allow_other_weights=True."
        needs = {need: b.edge for b in self.edges for need in b.edge._fitted_to(b)}
        for (model, identity), edge in needs.items() if not self.allow_other_weights else ():
            with edge._prefix_errors():
                model.require_identity(identity, or_else)

    def in_force(self, name: str) -> dict[object, Any]:
        """Lists the `EdgeState`s and the names of the hooks that act on an agent's next token."""
        edges: dict[object, Any] = {
            (bound.identity, bound.spent, bound.edge._versions): bound
            for bound in self.edges
            if bound.target == name and not isinstance(bound.edge, Recorder)
            if bound.source is None or bound.source in self.agents
        }
        on_model: dict[object, Any] = dict.fromkeys(
            self.models[name]._backend.user_hooks, "A hook on the model"
        )
        return {**edges, **self.observers.forward_hooks(name), **on_model}

    def rewrite(self) -> None:
        """Runs, in graph order, each rewrite that has not run and whose agents hold a KV cache."""
        for bound in self.acting(Rewriter):
            if not bound.spent and {*bound.since} <= {*self.agents}:
                target, source = self.agents[bound.target], self.agents[bound.edge.source]
                self.agents[bound.target] = bound.edge._rewrite(bound, target, source)
                self.update(bound, replace(bound, spent=True))

    def start_clock(self) -> None:
        self.starts = {}
        for name in self.agents:
            self.catch_up(name)

    def catch_up(self, name: str) -> None:
        """Counts all that an agent holds as from before this call's first step."""
        agent = self.agents[name]
        self.starts[name] = agent.lengths
        self.edges = [b.edge._catch_up(b, agent) if b.source == name else b for b in self.edges]
