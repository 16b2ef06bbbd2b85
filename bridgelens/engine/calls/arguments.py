"""Checks what users give to a context's calls."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from ...errors import BridgelensError, integer, is_integer
from ...specs.frozen import as_list
from ...specs.positions import KINDS
from ..inputs import encoding
from ..state.state import State

Agents = str | Sequence[str]


def rows(state: State, name: str, given: Any) -> list[Any]:
    found = encoding.split_rows(given)
    if not found:
        raise BridgelensError("An input is empty. Give it at least one row.")
    state.spread([len(found)], name if name == "A prompt" else f"The input for {name!r}")
    return found


def label(label: object) -> str | None:
    if label is None or (isinstance(label, str) and label and label not in KINDS):
        return label
    raise BridgelensError(f"A label is any text but 'fed' and 'generated', not {label!r}.")


def partners(state: State, agents: Agents, readers: Iterable[str]) -> list[str]:
    names = [agents] if isinstance(agents, str) else list(agents or ())
    for place, name in enumerate(names):
        state.agent(name)
        if name in (*readers, *names[:place]):
            raise BridgelensError(f"Agent {name!r} is named twice in one call. Name it once.")
    return names


def seeds(state: State, seed: Any) -> list[tuple[int, int]]:
    listed = as_list(seed)
    if not isinstance(listed, list) or not listed:
        return [(integer("seed", listed, least=0), row) for row in range(state.rows)]
    state.spread([len(listed)], "seed")
    if len(listed) != state.rows:
        raise BridgelensError(f"Give one seed for each of the {state.rows} rows, or a single int.")
    return [(integer("Each seed", each, least=0), 0) for each in listed]


def stops(state: State, names: Sequence[str], stop: Any) -> bool | list[int]:
    if isinstance(stop, bool):
        return stop
    ids = as_list(stop)
    if not isinstance(ids, list) or not all(map(is_integer, ids)):
        raise BridgelensError(f"stop must be True, False or a list of token ids, not {stop!r}.")
    if ids and not all(state.models.same_words(names[0], name) for name in names):
        raise BridgelensError(
            "stop lists ids, and these agents' tokenizers differ. Give True, False or stop_strings."
        )
    return encoding.token_ids(state.models[names[0]], ids)
