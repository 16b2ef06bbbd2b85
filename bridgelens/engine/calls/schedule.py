"""Who goes when. Sources go before their targets, and only a live loop is run tick by tick."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import replace
from typing import Any

from ..passes.interleaving import run
from ..passes.lane import Thread
from ..passes.view import Link
from ..state.edge import Bound
from ..state.memory import PerRow
from ..state.state import State

Test = Callable[[Bound], bool]


def upstream(
    state: State, agent: str, test: Test = bool, among: Collection[str] | None = None
) -> set[str]:
    """The agents from which a chain of edges that pass `test` leads to `agent`."""
    found: set[str] = set()
    frontier = {agent}
    while frontier:
        sources = {b.source for b in state.edges if b.source and b.target in frontier and test(b)}
        frontier = {name for name in sources - found if among is None or name in among}
        found |= frontier
    return found


def waves(state: State, agents: Iterable[str], test: Test) -> Iterator[list[str]]:
    """The agents in batches, each after all that it depends on. A cycle stays in one batch."""
    waiting = list(agents)
    sources = {name: upstream(state, name, test, waiting) for name in waiting}
    while waiting:
        wave = [a for a in waiting if all(a in sources[b] for b in sources[a] if b in waiting)]
        yield wave
        waiting = [name for name in waiting if name not in wave]


def follows(bound: Bound) -> bool:
    """Whether the target depends on what the source does in the same call."""
    return bound.edge._live or bound.edge._same_tick


def in_feed(state: State) -> Test:
    """In a feed, a link's target also waits for its source's first input."""
    return lambda b: follows(b) or (isinstance(b.edge, Link) and not state.ready(b.source))


def loops(state: State, agent: str, among: Collection[str]) -> bool:
    """Whether `agent` is in a cycle with a live edge, so that it must go a token at a time."""
    test = in_feed(state)
    cycle = {
        a for a in upstream(state, agent, test, among) if agent in upstream(state, a, test, among)
    }
    return any(
        b.edge._live and {b.source, b.target} <= cycle and state.ready(b.source)
        for b in state.edges
    )


def link_kinds(state: State, target: str) -> list[Any]:
    return list(dict.fromkeys(type(bound.edge) for bound in state.acting(Link, target)))


def place(state: State, target: str) -> None:
    for kind in link_kinds(state, target):
        kind._place(state, target)


def advance(state: State, stops: dict[str, PerRow]) -> None:
    """Processes each agent's history up to its `stops`, and stores the result."""
    moving = [name for name, stop in stops.items() if (stop > state.agents[name].lengths).any()]
    for wave in waves(state, moving, lambda bound: bound.edge._same_tick):
        for name in wave:
            place(state, name)
        work = {name: _threads(state, name, stops[name]) for name in wave}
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
            state.agents[name] = outcome.agent
            for _, bound, site, kept in outcome.kept:
                now = state.edges[numbers[bound]]
                more = {site: (*now.kept.get(site, ()), kept)}
                state.edges[numbers[bound]] = replace(now, kept={**now.kept, **more})


def _threads(state: State, name: str, stops: PerRow) -> list[Thread]:
    agent = state.agents[name]
    rows = enumerate(zip(agent.histories, agent.lengths, stops.tolist(), agent.ends, strict=True))
    every = state.listener and state.listener.agent == name
    return [
        Thread(row, history, stop, reads=int(stop - held if every else stop == end))
        for row, (history, held, stop, end) in rows
        if stop > held
    ]
