"""Shows which tokens a graph's edges read and write."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby

from pandas import DataFrame

from ...models.loaded import Loaded
from ..passes.view import Linker
from ..state.edge import Edge, EdgeState
from ..state.kv_cache import EMBEDDING, ids_of
from ..state.state import State


def describe(state: State, edges: Sequence[Edge]) -> DataFrame:
    """An edge that is not in the context is shown as if it had been there from the start.

    A link is shown as it would be in a fork.
    """
    before, state = state.edges, state.copy()
    state.enter(edges)
    lines = []
    for bound in state.edges:
        if not isinstance(bound.edge, Linker) and all(
            old.identity is not bound.identity for old in before
        ):
            bound = replace(bound, since=dict.fromkeys(bound.since, 0))
        for row in range(state.rows):
            target = _side(state, bound, row, of_source=False)
            source = _side(state, bound, row, of_source=True) if bound.source else ""
            lines.append((repr(bound.edge), row, *bound.edge._reads_and_writes(source, target)))
    return DataFrame(lines, columns=["edge", "row", "reads", "writes"])


def _side(state: State, bound: EdgeState, row: int, of_source: bool) -> str:
    edge, name = bound.edge, bound.edge.source if of_source else bound.target
    if name not in state.agents:
        return f"{name}: not fed yet"
    history = state.agents[name].histories[row]
    ids = ids_of(history)
    selected = {i for i in bound.select(history, row, of_source) if i < len(ids)}
    chosen = edge._listed_tokens(sorted(selected), len(ids), of_source)
    runs = [[i for _, i in run] for _, run in groupby(enumerate(chosen), lambda p: p[1] - p[0])]
    shown = [f"{_range(run)} {_text(state.models[name], [ids[i] for i in run])}" for run in runs]
    if bound.positions(of_source) is None and not of_source and edge._lasting:
        shown.append("every later token")
    return f"{name}: {', '.join(shown) or 'no token yet'}"


def _range(run: Sequence[int]) -> str:
    return str(run[0]) if len(run) == 1 else f"{run[0]}-{run[-1]}"


def _text(model: Loaded, ids: Sequence[int]) -> str:
    if model.tokenizer is None:
        return str(list(ids))
    stretches = groupby(ids, key=lambda token: token == EMBEDDING)
    decode = model.text.decode
    return repr("".join("<embeddings>" if given else decode(list(run)) for given, run in stretches))
