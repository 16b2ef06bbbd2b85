"""Makes sure that no edge is a silent no-op.

What can never match is refused when an input is fed. What a later call could still match is
refused when a result is read while it has matched nothing.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

from ...errors import BridgelensError
from ...specs.positions import Combined, Positions, Role, Slice, Span, parts_of
from ..passes.view import Hider, Linker
from ..state.edge import EdgeState, Recorder, Rewriter, Scorer
from ..state.kv_cache import SKIPPED, History, length
from ..state.state import State
from .schedule import upstream


def check_input(state: State, agent: str, histories: Sequence[History]) -> None:
    """Before `agent` processes the last chunk of these histories."""
    first = len(histories[0]) == 1
    for bound in state.edges:
        if bound.source == agent and bound.edge._keeps == agent:
            _require_match(bound, histories, of_source=True, spans_only=True)
        if bound.target != agent:
            continue
        for side in bound.edge._target_sides:
            _require_match(bound, histories, of_source=side, spans_only=True)
        if bound.source and bound.edge._needs_source(first):
            _require_agent(state, bound, bound.source)
    for bound in state.acting(Linker, agent):
        if bound.source in state.agents:
            source = state.agents[bound.edge.source].histories
            _require_match(bound, source, of_source=True, spans_only=bound.edge._live)


def check_sampling_loop(state: State, agent: str, steps: int) -> None:
    """Refuses what looks like a user's own sampling loop, if an edge is missing its tokens.

    Two single tokens in a row are such a loop, and so is one whose logits are then read.
    """
    histories = state.agents[agent].histories
    latest = (chunk for history in histories for chunk in history[-steps:])
    if any((chunk.kind, chunk.label, len(chunk.ids)) != ("fed", None, 1) for chunk in latest):
        return
    for bound in state.edges:
        is_under = bound.target == agent and len(histories[0]) - steps >= max(bound.since[agent], 1)
        if is_under and bound.positions(of_source=False) == "generated":
            raise BridgelensError(
                f"{bound.edge} does not act on tokens that are fed one at a time. If you are "
                "sampling, feed each with label='generated'. If they belong to the prompt, give "
                "them any other label."
            )


def check_held_logits(state: State, agent: str) -> None:
    """Before logits that were computed in an earlier call are given out as a result."""
    under = state.agents[agent].computed_under
    for key, actor in state.in_force(agent).items():
        is_edge = isinstance(actor, EdgeState)
        if key in under or (is_edge and actor.positions(of_source=False) == "generated"):
            continue
        if is_edge and isinstance(actor.edge, Rewriter):
            raise BridgelensError(
                f"{actor.edge} changed what {agent!r} holds after its last token was read, so the "
                f"logits would not show it. Give more input, as in ctx.logits({agent!r}, text)."
            )
        raise BridgelensError(
            f"{actor.edge if is_edge else actor} has not acted on the last token of {agent!r}, "
            "since it was added or its tensors were changed after that token was read. The logits "
            "that the agent holds would not show it. Feed the prompt under the graph, or keep the "
            f"prompt's last word out of the feed and call ctx.logits({agent!r}, last_word)[:, -1]."
        )


def check_upstream(state: State, agent: str, alongside: Collection[str] = ()) -> None:
    """Refuses an edge that could reach a result only through tokens that were processed before it.

    An edge in a cycle is left alone, since the other half of a two-way link is rightly idle.
    """
    sources = upstream(state, agent) & state.agents.keys() - {agent, *alongside}
    for bound in state.edges if sources else ():
        if bound.target not in sources or isinstance(bound.edge, Recorder | Rewriter):
            continue
        is_idle = len(state.agents[bound.target].histories[0]) <= bound.since[bound.target]
        if not is_idle or bound.positions(of_source=False) == "generated":
            continue
        if not bound.source or bound.target not in upstream(state, bound.source):
            raise BridgelensError(
                f"{bound.edge} has not acted: {bound.target!r} has processed no token since the "
                f"edge was added, so {agent!r} would read its unchanged KV cache. Feed "
                f"{bound.target!r} under the graph."
            )


def check_result(
    state: State, agent: str, histories: Sequence[History], ahead: int = 0, scored: bool = False
) -> None:
    """Before a result of `agent` is returned. `ahead` more tokens may be generated first."""
    for bound in state.edges:
        if isinstance(bound.edge, Scorer) and ahead:
            _require_agent(state, bound, bound.target)
        if isinstance(bound.edge, Recorder):
            continue
        if bound.target not in state.agents and agent not in upstream(state, bound.target):
            _require_agent(state, bound, bound.target)
        if bound.target != agent:
            continue
        if bound.source:
            _require_agent(state, bound, bound.source)
        if len(histories[0]) > bound.since[agent]:
            for side in bound.edge._target_sides:
                _require_match(bound, histories, of_source=side, ahead=ahead)
            if isinstance(bound.edge, Hider):
                _require_order(bound, histories, ahead)
            idle = scored and not ahead and bound.positions(of_source=False) == "generated"
            if idle and not any(
                bound.select(history, row, of_source=False) for row, history in enumerate(histories)
            ):
                raise BridgelensError(
                    f"{bound.edge} selects no token: nothing was generated, and one-token choices "
                    "are read from the prompt's last token. Select that, with positions=-1."
                )
            if bound.source and isinstance(bound.edge, Linker):
                source = state.agents[bound.source].histories
                _require_match(bound, source, of_source=True, ahead=ahead)


def check_recorded(state: State, agent: str, histories: Sequence[History]) -> None:
    for bound in state.acting(Recorder, agent):
        _require_match(bound, histories, of_source=False)


def _require_agent(state: State, bound: EdgeState, name: str) -> None:
    with bound.edge._prefix_errors():
        state.agent(name)


def _require_match(
    bound: EdgeState,
    histories: Sequence[History],
    *,
    of_source: bool,
    spans_only: bool = False,
    ahead: int = 0,
) -> None:
    """Each part of a combined selector must match, as it would have to alone."""
    for part in parts_of(bound.positions(of_source)):
        _require_part(bound, part, histories, of_source, spans_only, ahead)
    if isinstance(bound.positions(of_source), Role | Combined) and not spans_only:
        _require_some_row(bound, histories, of_source)


def _require_order(bound: EdgeState, histories: Sequence[History], ahead: int) -> None:
    """Refuses a knockout whose positions all come before its span, which they cannot see anyway."""
    positions = bound.positions(of_source=True)
    if positions is None or (ahead and not isinstance(positions, Span | int | tuple)):
        return
    sides = (
        (bound.select(history, row, True), bound.select(history, row, False))
        for row, history in enumerate(histories)
    )
    if all(readers and span and max(readers) < min(span) for readers, span in sides):
        raise BridgelensError(
            f"{bound.edge} hides nothing, because its positions all come before its span, and a "
            "token never attends to later ones. Give the tokens to hide as the span, and the "
            "tokens that must not see them as positions."
        )


def _require_some_row(bound: EdgeState, histories: Sequence[History], of_source: bool) -> None:
    """A role need not speak in every chat, but it must in some, unless it is still to come."""
    if any(bound.select(history, row, of_source) for row, history in enumerate(histories)):
        return
    parts = parts_of(bound.positions(of_source))
    has_tools = any(c.said and c.said.tokens_of("tool") for history in histories for c in history)
    later = [Role("assistant"), "generated"]
    if not has_tools:
        later.append(Role("tool"))
    if not any(x in later or (isinstance(x, Span) and x.missing == "skip") for x in parts):
        raise BridgelensError(
            f"{bound.edge} selects no token in any row. An edge acts only on tokens that are "
            "processed after it was added, and numbers count all of an agent's tokens, not a "
            "role's. A role counts only the messages that you gave, not a template's default "
            "system prompt. Check the selection with graph.describe, or add the edge before the "
            "feed."
        )


def _require_part(
    bound: EdgeState,
    positions: Positions,
    histories: Sequence[History],
    of_source: bool,
    spans_only: bool,
    ahead: int,
) -> None:
    fixed = of_source and bound.edge._fixed_length(bound, histories[0]) is not None
    if positions is None or (positions == "generated" and not fixed):
        return
    if isinstance(positions, Span) and positions.missing == "skip":
        return
    agent = bound.source if of_source and bound.source else bound.target
    for row, history in enumerate(histories):
        recent = history[bound.since[agent] :]
        if not length(recent) and any(chunk.kind == SKIPPED for chunk in recent):
            continue
        if isinstance(positions, Role):
            if positions.role == "assistant" or any(chunk.said for chunk in history):
                continue
            raise BridgelensError(f"{bound.edge} selects a role, but {agent!r} has read no chat.")
        chosen = bound.select(history, row, of_source, positions)
        if spans_only and not isinstance(positions, Span):
            continue
        known = bound.edge._fixed_length(bound, history) if fixed else length(history) + ahead
        reached = [token < known for token in chosen]
        if (any(reached) and (all(reached) or not fixed)) or (
            isinstance(positions, tuple) and not chosen
        ):
            continue
        if ahead and not fixed and positions == history[-1].label:
            continue
        if isinstance(positions, Slice):
            start, stop = positions.start or 0, positions.stop or known
            if ahead and not fixed and start < known and stop > length(history):
                continue
            fix = f"It has {known} tokens."
        elif isinstance(positions, Span):
            fix = "Check its spelling and spaces, or pass missing='skip'."
            if not of_source and bound.since[agent]:
                fix += " Most edges search only the text that is fed after they were added."
        elif isinstance(positions, str):
            fix = "Use 'fed', 'generated', the label of a call, or for chat messages a bl.Role."
            fix += " To select tokens by their text, use a bl.Span."
        else:
            fix = f"It has {known} tokens, and no position {max(chosen)}."
        raise BridgelensError(
            f"{bound.edge} selects no token in row {row} of {agent!r}. {fix} If the edge is meant "
            "for a later call, add it then, with fork."
        )
