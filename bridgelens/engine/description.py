"""Shows which tokens a graph's edges read and write."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby

from pandas import DataFrame

from ..edges import Inject, Mask, Patch, Record, Rewrite, Splice
from ..graph import Graph
from .binding import Bound
from .memory import EMBEDDING, ids_of
from .state import State


def describe(state: State, graph: Graph) -> DataFrame:
    """An edge that is not in the context is shown as if it had been there from the start.

    A link is shown as it would be in a fork.
    """
    before, state = state.edges, state.copy()
    state.enter(graph)
    lines = []
    for bound in state.edges:
        if not isinstance(bound.edge, Splice) and all(old.edge != bound.edge for old in before):
            bound = replace(bound, since=dict.fromkeys(bound.since, 0))
        for row in range(state.rows):
            target = _side(state, bound, row, of_source=False)
            source = _side(state, bound, row, of_source=True) if bound.source else ""
            if isinstance(bound.edge, Patch) and not bound.source:
                source = "a cache"
            reads, writes = (target, "") if isinstance(bound.edge, Record) else (source, target)
            lines.append((repr(bound.edge), row, reads, writes))
    return DataFrame(lines, columns=["edge", "row", "reads", "writes"])


def _side(state: State, bound: Bound, row: int, of_source: bool) -> str:
    edge, name = bound.edge, bound.edge.source if of_source else bound.target
    if name not in state.agents:
        return f"{name}: not fed yet"
    history = state.agents[name].histories[row]
    ids = ids_of(history)
    if isinstance(edge, Rewrite):
        chosen: Sequence[int] = range(len(ids))
    else:
        chosen = sorted(
            {i for i in bound.select(state.model, history, row, of_source) if i < len(ids)}
        )
    if isinstance(edge, Inject) and of_source:
        start = chosen[0] if chosen else len(ids)
        chosen = range(max(start - 1, 0), len(ids))
    runs = [[i for _, i in run] for _, run in groupby(enumerate(chosen), lambda p: p[1] - p[0])]
    shown = [f"{_range(run)} {_text(state, [ids[i] for i in run])}" for run in runs]
    if (
        bound.positions(of_source) is None
        and not of_source
        and not isinstance(edge, Mask | Rewrite)
    ):
        shown.append("every later token")
    return f"{name}: {', '.join(shown) or 'no token yet'}"


def _range(run: Sequence[int]) -> str:
    return str(run[0]) if len(run) == 1 else f"{run[0]}-{run[-1]}"


def _text(state: State, ids: Sequence[int]) -> str:
    if state.model.tokenizer is None:
        return str(list(ids))
    stretches = groupby(ids, key=lambda token: token == EMBEDDING)
    decode = state.model._text.decode
    return repr("".join("<embeddings>" if given else decode(list(run)) for given, run in stretches))
