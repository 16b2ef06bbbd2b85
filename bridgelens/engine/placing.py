"""Where spliced memories lie among the target's positions."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from ..devices import sent
from ..edges import Splice
from .binding import Bound
from .memory import PerRow, Segment, columns
from .state import State


def place(state: State, target: str) -> None:
    """Lines up the moved sources of `target` that have no place yet, in graph order."""
    for side in ("before", "after"):
        sources: dict[str, list[int]] = {}
        for number, bound in enumerate(state.edges):
            moved = isinstance(bound.edge, Splice) and bound.edge.place == side
            if moved and bound.target == target and state.ready(bound.source):
                sources.setdefault(bound.edge.source, []).append(number)
        if sources:
            _line_up(state, target, side, list(sources.values()))


def _line_up(state: State, target: str, side: str, sources: list[list[int]]) -> None:
    """`sources` has each source's edges, which share one place."""
    agent = state.agents[target]
    backward = side == "before" and bool(agent.segments)
    cursor = agent.segments[0].position[:, 0] if backward else agent.next_position
    placed = [edges for edges in sources if state.edges[edges[0]].shift is not None]
    waiting = [edges for edges in sources if edges not in placed]
    for edges in placed + (waiting[::-1] if backward else waiting):
        first = state.edges[edges[0]]
        low, high = _extent(state, first)
        gap = max(state.edges[number].edge.offset for number in edges)
        if first.shift is not None:
            shift = first.shift
        elif backward:
            shift = cursor - high
        elif side == "after":
            shift = cursor - low
        else:
            # An empty target continues its first source where that lies, so no key has to move.
            shift = (cursor - low) * (edges is not sources[0]) + gap
        for number in edges:
            if state.edges[number].shift is None:
                state.edges[number] = replace(state.edges[number], shift=shift, moved={})
        if backward:
            cursor = np.minimum(cursor, low + shift - gap)
        else:
            cursor = np.maximum(cursor, high + shift + gap * (side == "after"))
    if not backward:
        state.agents[target] = replace(agent, next_position=cursor)


def _extent(state: State, bound: Bound) -> tuple[PerRow, PerRow]:
    """The first position of a link's fixed memory, and the one after its last."""
    source = state.agents[bound.edge.source]
    index, position = columns(source.segments, "index"), columns(source.segments, "position")
    last = np.array([bound.held(history) - 1 for history in source.histories])
    return position[index == 0], position[index == last[:, None]] + 1


def as_placed(state: State, bound: Bound, segment: Segment) -> Segment:
    """A segment of a link's source, at the positions where the target sees it."""
    edge = bound.edge
    shift = np.full(state.rows, -edge.offset if edge.place == "before" else edge.offset)
    shift += 0 if bound.shift is None else bound.shift
    if not shift.any():
        return segment
    if (moved := bound.moved.get(segment)) is None:
        keys = state.model._rotation.move(segment.keys, sent(shift, state.model.device))
        moved = replace(segment, keys=keys, position=segment.position + shift[:, None])
        for stale in bound.moved.keys() - state.agents[edge.source].segments:
            del bound.moved[stale]
        bound.moved[segment] = moved
    return moved
