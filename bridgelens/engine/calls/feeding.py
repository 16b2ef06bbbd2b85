"""Reading inputs, while other agents go on generating."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ...errors import BridgelensError
from ..inputs.encoding import encode
from ..inputs.rollback import roll_back
from ..state.kv_cache import SKIPPED, Agent, Chunk, History, PerRow
from ..state.state import State
from . import decoding
from .audit import check_input
from .schedule import advance, in_feed, in_live_cycles, link_kinds, waves

SKIP = object()
"""Stands for a row that gets nothing in a feed."""
_COLUMNS = 1024
"""Tokens a row in one pass: the attention bias grows with this times the KV cache's length."""


def memories_ahead(state: State, name: str) -> Iterator[Sequence[History]]:
    """The KV caches that lie in front of `name` if it is empty, the nearest first."""
    for kind in link_kinds(state, name):
        yield from kind._in_front(state, name)


def encode_rows(
    state: State, name: str, rows: Sequence[Any], label: str | None, tools: Any = None
) -> list[Chunk]:
    """An input's chunks, one for each row of the context."""
    before: Sequence[History] = state.agents[name].histories
    if not (own := bool(before[0])):
        before = next(memories_ahead(state, name), before)
    encoded: dict[tuple[int, object], Chunk] = {}
    chunks = []
    for row, past in zip(list(rows) * (state.rows // len(rows)), before, strict=True):
        case = (id(row), tuple((chunk.said, chunk.kind) for chunk in past))
        if row is SKIP and not own:
            raise BridgelensError(f"A row of {name!r} is None, but every row needs a first input.")
        if row is SKIP:
            encoded[case] = Chunk((), SKIPPED)
        elif case not in encoded:
            encoded[case] = encode(state.models[name], row, past, label, own, tools)
        chunks.append(encoded[case])
    return chunks


def feed(
    state: State,
    inputs: Mapping[str, Sequence[Any]],
    label: str | None,
    alongside: Sequence[str],
    tools: Any = None,
) -> None:
    for name in inputs:
        state.agents.setdefault(name, Agent.empty(state.rows))
    state.start_clock()
    for wave in waves(state, inputs, in_feed(state)):
        for name in wave:
            chunks = encode_rows(state, name, inputs[name], label, tools)
            if label == "generated":
                chunks = [replace(c, kind=label, label=None) if c.ids else c for c in chunks]
            roll_back(state, name, chunks)
            state.agents[name] = state.agents[name].with_chunks(chunks)
    for name in inputs:
        check_input(state, name, state.agents[name].histories)
    for name in alongside:
        decoding.begin(state, name)
    read(state, list(inputs), alongside)


def read(
    state: State, readers: Sequence[str], alongside: Sequence[str], steps: PerRow | None = None
) -> None:
    """Processes what `readers` have not yet, while `alongside` generate a token for each step."""
    if steps is None:
        steps = np.max([state.agents[n].ends - state.agents[n].lengths for n in readers], axis=0)
    movers = [*readers, *alongside]
    decoder = decoding.Decoder()
    for wave in waves(state, movers, in_feed(state)):
        stepping = {*alongside, *in_live_cycles(state, wave)}
        stepwise = [name for name in wave if name in stepping]
        whole = [name for name in wave if name not in stepwise]
        # Users' hooks see a whole input at once.
        most = min(_COLUMNS, state.listener.columns) if state.listener else _COLUMNS
        while _advance(state, whole, max(m._limit for m in state.models) if state.plain else most):
            pass
        for step in range(int(steps.max()) if stepwise else 0):
            for name in stepwise:
                if name in alongside:
                    decoder.write(state, name, step < steps)
            _advance(state, stepwise, 1)
        for name in wave:
            if not state.ready(name):
                state.catch_up(name)


def _advance(state: State, names: Sequence[str], most: int) -> bool:
    """Processes at most that many more tokens in each row. Returns whether any are left."""
    agents = {name: state.agents[name] for name in names}
    advance(state, {name: np.minimum(a.lengths + most, a.ends) for name, a in agents.items()})
    return any((agent.lengths + most < agent.ends).any() for agent in agents.values())
