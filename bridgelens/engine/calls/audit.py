"""Makes sure that no edge is a silent no-op.

What can never match is refused when an input is fed. What a later call could still match is
refused when a result is read while it has matched nothing.
"""

from __future__ import annotations

import warnings
from collections.abc import Sequence

from ...errors import BridgelensError
from ...positions import Span
from ..passes.view import Link
from ..state.edge import Bound, Recorder
from ..state.memory import History, length
from ..state.state import State
from .schedule import upstream


def check_input(state: State, agent: str, histories: Sequence[History]) -> None:
    """Before `agent` processes the last piece of these histories."""
    first = len(histories[0]) == 1
    for bound in state.edges:
        if bound.source == agent and bound.edge._keeps == agent:
            _require_match(state, bound, histories, of_source=True, spans_only=True)
        if bound.target != agent:
            continue
        _require_match(state, bound, histories, of_source=False, spans_only=True)
        if bound.source and bound.edge._needs_source(first):
            _require_agent(state, bound, bound.source)
    for bound in state.acting(Link, agent):
        if bound.source in state.agents:
            source = state.agents[bound.edge.source].histories
            _require_match(state, bound, source, of_source=True, spans_only=bound.edge._live)


def check_step(state: State, agent: str) -> None:
    """After a feed. One token at a time is how a user's own sampling loop feeds."""
    histories = state.agents[agent].histories
    if all(len(h) > 1 and h[-1].kind == "fed" and len(h[-1].ids) == 1 for h in histories):
        for bound in state.edges:
            if bound.target == agent and bound.positions(of_source=False) == "generated":
                warnings.warn(
                    f"{bound.edge} leaves this token alone, since it is fed. If you are sampling, "
                    "feed it with label='generated', or give generate a logits_processor.",
                    stacklevel=3,
                )


def check_result(
    state: State, agent: str, histories: Sequence[History], ahead: int = 0, scored: bool = False
) -> None:
    """Before a result of `agent` is returned. `ahead` more tokens may be generated first."""
    for bound in state.edges:
        if isinstance(bound.edge, Recorder):
            continue
        if bound.target not in state.agents and agent not in upstream(state, bound.target):
            _require_agent(state, bound, bound.target)
        if bound.target != agent:
            continue
        if bound.source:
            _require_agent(state, bound, bound.source)
        if len(histories[0]) > bound.since[agent]:
            _require_match(state, bound, histories, of_source=False, ahead=ahead)
            idle = scored and not ahead and bound.positions(of_source=False) == "generated"
            if idle and not any(
                bound.select(history, row, of_source=False) for row, history in enumerate(histories)
            ):
                raise BridgelensError(
                    f"{bound.edge} selects no token: nothing was generated, and one-token choices "
                    "are read from the prompt's last token. Select that, with positions=-1."
                )
            if bound.source and isinstance(bound.edge, Link):
                source = state.agents[bound.source].histories
                _require_match(state, bound, source, of_source=True, ahead=ahead)


def check_recorded(state: State, agent: str, histories: Sequence[History]) -> None:
    for bound in state.acting(Recorder, agent):
        _require_match(state, bound, histories, of_source=False)


def _require_agent(state: State, bound: Bound, name: str) -> None:
    with bound.edge._named():
        state.agent(name)


def _require_match(
    state: State,
    bound: Bound,
    histories: Sequence[History],
    *,
    of_source: bool,
    spans_only: bool = False,
    ahead: int = 0,
) -> None:
    positions = bound.positions(of_source)
    fixed = bound.edge._settled(bound, histories[0]) is not None
    if positions is None or (positions == "generated" and not fixed):
        return
    if isinstance(positions, Span) and positions.missing == "skip":
        return
    for row, history in enumerate(histories):
        chosen = bound.select(history, row, of_source)
        if spans_only and not isinstance(positions, Span):
            continue
        known = bound.edge._settled(bound, history) if fixed else length(history) + ahead
        reached = [token < known for token in chosen]
        if (any(reached) and (all(reached) or not fixed)) or (
            isinstance(positions, tuple) and not chosen
        ):
            continue
        if ahead and not fixed and positions == history[-1].label:
            continue
        agent = bound.source if of_source else bound.target
        if isinstance(positions, Span):
            fix = "Check its spelling and spaces, or pass missing='skip'."
        elif isinstance(positions, str):
            fix = "Use 'fed', 'generated' or the label of a call."
        else:
            fix = f"It has {known} tokens, and no position {max(chosen)}."
        raise BridgelensError(
            f"{bound.edge} selects no token in row {row} of {agent!r}. {fix} If the edge is meant "
            "for a later call, add it then, with fork."
        )
