"""Orders the agents: sources run before their targets, and a live loop runs step by step."""

from __future__ import annotations

from collections.abc import Callable, Collection, Container, Mapping, Sequence
from dataclasses import replace
from typing import Any

from ..passes.agent_batch import TokenSeq
from ..passes.interleaving import run
from ..passes.view import Linker
from ..state.edge import EdgeState
from ..state.kv_cache import History, PerRow
from ..state.state import State

Test = Callable[[EdgeState], bool]


def upstream(
    state: State, agent: str, test: Test = bool, among: Collection[str] | None = None
) -> set[str]:
    """The agents from which a chain of edges that pass `test` leads to `agent`."""
    return _ancestors(_sources(state, test, among), agent)


def _sources(state: State, test: Test, among: Collection[str] | None) -> dict[str, set[str]]:
    sources: dict[str, set[str]] = {}
    allowed = None if among is None else set(among)
    for bound in state.edges:
        if bound.source and (allowed is None or bound.source in allowed) and test(bound):
            sources.setdefault(bound.target, set()).add(bound.source)
    return sources


def _ancestors(sources: Mapping[str, set[str]], agent: str, seen: Container[str] = ()) -> set[str]:
    found: set[str] = set()
    frontier = [agent]
    while frontier:
        new = {n for n in sources.get(frontier.pop(), ()) if n not in found and n not in seen}
        found |= new
        frontier += new
    return found


def _cycles(sources: Mapping[str, set[str]], agents: Collection[str]) -> dict[str, int]:
    """A number for each agent, which only those in a cycle share, and which rises along the edges.

    This is Kosaraju's method, which looks at each edge twice.
    """
    targets: dict[str, list[str]] = {name: [] for name in agents}
    for name in agents:
        for source in sources.get(name, ()):
            targets[source].append(name)
    finished, path = [], [("", iter(agents))]
    while path:
        if (name := next(path[-1][1], "")) in targets:
            path.append((name, iter(targets.pop(name))))
        elif not name:
            finished.append(path.pop()[0])
    numbers: dict[str, int] = {}
    for name in reversed(finished[:-1]):
        if name not in numbers:
            numbers |= dict.fromkeys({name} | _ancestors(sources, name, numbers), len(numbers))
    return numbers


def waves(state: State, agents: Collection[str], test: Test) -> list[list[str]]:
    """The agents in batches, each after all that it depends on. A cycle stays in one batch."""
    sources = _sources(state, test, agents)
    cycles = _cycles(sources, agents)
    depths = dict.fromkeys(cycles.values(), 0)
    for name, cycle in cycles.items():
        earlier = {cycles[source] for source in sources.get(name, ())} - {cycle}
        depths[cycle] = max([depths[cycle], *(depths[other] + 1 for other in earlier)])
    found: list[list[str]] = [[] for _ in set(depths.values())]
    for name in agents:
        found[depths[cycles[name]]].append(name)
    return found


def follows(bound: EdgeState) -> bool:
    """Whether the target depends on what the source does in the same call."""
    return bound.edge._live or bound.edge._same_step


def in_feed(state: State) -> Test:
    """In a feed, a link's target also waits for its source's first input."""
    return lambda b: follows(b) or (isinstance(b.edge, Linker) and not state.ready(b.source))


def in_live_cycles(state: State, agents: Collection[str]) -> set[str]:
    """Those of the agents that are in a cycle with a live edge, and so go a token at a time."""
    cycles = _cycles(_sources(state, in_feed(state), agents), agents)
    live = {
        cycles[b.target]
        for b in state.edges
        if b.edge._live and state.ready(b.source) and b.target in cycles
        if cycles.get(b.edge.source) == cycles[b.target]
    }
    return {name for name, cycle in cycles.items() if cycle in live}


def link_kinds(state: State, target: str) -> list[Any]:
    return list(dict.fromkeys(type(bound.edge) for bound in state.acting(Linker, target)))


def place(state: State, target: str) -> None:
    for kind in link_kinds(state, target):
        kind._place(state, target)


def with_placed(state: State, target: str) -> Sequence[History]:
    """Each row's history as the text that the agent reads, placed KV caches included."""
    kinds = link_kinds(state, target)
    return kinds[0]._with_placed(state, target) if kinds else state.agents[target].histories


def advance(state: State, stops: dict[str, PerRow]) -> None:
    """Processes each agent's history up to its `stops`, and stores the result."""
    moving = [name for name, stop in stops.items() if (stop > state.agents[name].lengths).any()]
    for wave in waves(state, moving, lambda bound: bound.edge._same_step):
        for name in wave:
            place(state, name)
        work = {name: _sequences(state, name, stops[name]) for name in wave}
        numbers = {bound: number for number, bound in enumerate(state.edges)}
        for name, outcome in run(state, work, store=True).items():
            assert outcome.agent is not None
            if state.listener and state.listener.agent == name:
                held = state.agents[name].lengths
                heard = zip(work[name], outcome.reads, strict=True)
                state.listener.hear(
                    outcome.logits,
                    [(t.row, t.history, range(held[t.row], t.stop), r) for t, r in heard],
                )
            under = frozenset(state.in_force(name))
            state.agents[name] = replace(outcome.agent, computed_under=under)
            for _, bound, site, kept in outcome.kept:
                state.keep(numbers[bound], site, kept)


def _sequences(state: State, name: str, stops: PerRow) -> list[TokenSeq]:
    agent = state.agents[name]
    rows = enumerate(zip(agent.histories, agent.lengths, stops.tolist(), agent.ends, strict=True))
    every = state.listener and state.listener.agent == name
    has_logits = state.depth is None
    return [
        TokenSeq(
            row, history, stop, reads=int(stop - held if every else stop == end and has_logits)
        )
        for row, (history, held, stop, end) in rows
        if stop > held
    ]
