"""Rolls back the KV cache when a chat template drops tokens with which the last prompt ended."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ...errors import BridgelensError
from ..state.edge import EdgeState
from ..state.memory import PREFIX_IDS, Agent, Chunk, Kept, PerRow, columns, truncate
from ..state.selection import numbers
from ..state.state import State


def roll_back(state: State, name: str, chunks: Sequence[Chunk]) -> None:
    """Leaves an agent, and what edges kept of it, without the tokens that `chunks` replace."""
    counts = np.array([chunk.replaces for chunk in chunks])
    if not counts.any():
        return
    before = state.agents[name]
    state.agents[name] = after = _shorten(before, before.lengths - counts)
    for number, bound in enumerate(state.edges):
        _require_same_tokens(state, bound, name, before, after.with_chunks(chunks))
        if (bound.source or bound.target) == name:
            kept = {site: _earlier(parts, after.lengths) for site, parts in bound.kept.items()}
            state.edges[number] = replace(bound, kept={s: k for s, k in kept.items() if k})
    state.catch_up(name)


def _shorten(agent: Agent, lengths: PerRow) -> Agent:
    index, position = columns(agent.segments, "index"), columns(agent.segments, "position")
    last, first_gone = (
        position[index == at[:, None]]
        for at in (agent.lengths - 1, lengths.clip(max=agent.lengths - 1))
    )
    # A memory that was placed after the last token keeps its place.
    rewinds = (lengths < agent.lengths) & (agent.next_position == last + 1)
    cases = list(zip(agent.prefix_id.tolist(), lengths.tolist(), strict=True))
    prefix_ids = {case: next(PREFIX_IDS) for case in cases}
    return replace(
        agent,
        histories=tuple(map(truncate, agent.histories, lengths.tolist())),
        lengths=lengths,
        next_position=np.where(rewinds, first_gone, agent.next_position),
        prefix_id=np.array([prefix_ids[case] for case in cases]),
        segments=tuple(
            replace(segment, index=np.where(segment.index < lengths[:, None], segment.index, -1))
            for segment in agent.segments
        ),
    )


def _earlier(parts: Sequence[Kept], lengths: PerRow) -> tuple[Kept, ...]:
    staying = ((part, np.flatnonzero(part.index < lengths[part.rows])) for part in parts)
    return tuple(part.only(at) for part, at in staying if len(at))


def _require_same_tokens(state: State, bound: EdgeState, name: str, old: Agent, new: Agent) -> None:
    """A position that counts back must not come to mean a token that is already processed."""
    sides = [side for side, agent in ((True, bound.source), (False, bound.target)) if agent == name]
    for row, histories in enumerate(zip(old.histories, new.histories, strict=True)):
        for of_source in sides:
            counts_back = min(numbers(bound.positions(of_source), row) or [0]) < 0
            if counts_back and len(histories[0]) > bound.since[name]:
                was, now = (bound.select(h, row, of_source) for h in histories)
                staying = range(new.lengths[row])
                if {*was}.intersection(staying) != {*now}.intersection(staying):
                    raise BridgelensError(
                        f"{bound.edge} counts back from the end of an input whose last tokens the "
                        "chat template now replaces. Feed these messages together with that input."
                    )
