"""Choosing tokens, and generating in lockstep."""

from __future__ import annotations

import zlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Bool

from ...devices import sent
from ...errors import BridgelensError
from ..state.memory import Piece
from ..state.state import State
from .audit import check_input, check_result
from .schedule import advance


@dataclass(frozen=True)
class Decoder:
    banned: Sequence[int] = ()
    stops: Sequence[int] = ()
    temperature: float = 0.0
    seeds: Sequence[tuple[int, ...]] = ()
    """One per row."""

    def write(self, state: State, name: str, active: Bool[np.ndarray, " rows"]) -> np.ndarray:
        """Adds the next token to each active row's history. Returns the rows that did not stop."""
        agent = state.agents[name]
        assert agent.logits is not None
        logits = agent.logits.cpu() if agent.logits.is_mps else agent.logits  # MPS has no float64.
        if self.banned:
            logits = logits.index_fill(1, sent(np.array(self.banned), logits.device), -torch.inf)
        best, picked = logits.max(dim=-1)
        if self.temperature:
            # Each draw has its own stream, so no row depends on the batch or on earlier calls.
            salt = zlib.crc32(name.encode())
            streams = zip(self.seeds, agent.lengths, strict=True)
            draws = [np.random.default_rng([*seed, salt, at]).random() for seed, at in streams]
            mass = (logits.double() / self.temperature).softmax(dim=-1).cumsum(dim=-1)
            limits = sent(np.array(draws), mass.device)[:, None] * mass[:, -1:]
            picked = torch.searchsorted(mass, limits, right=True)[:, 0]
        tokens = picked.where(~best.isnan(), -1).cpu().numpy()  # A tick's one wait for the device.
        if (tokens[active] < 0).any():
            raise BridgelensError(
                f"The logits of {name!r} are NaN, so it has no next token. Lower the gain or "
                "weight of the edges, or load the model in float32."
            )
        active = active & ~np.isin(tokens, self.stops)
        chosen = [int(token) if on else None for token, on in zip(tokens, active, strict=True)]
        state.agents[name] = agent.with_tokens(chosen)
        return active


def endless(state: State) -> Decoder:
    """How agents decode alongside another: greedily, and never stopping."""
    return Decoder(banned=state.model._stop_ids)


def begin(state: State, name: str, label: str | None = None) -> None:
    """Opens a generated piece in each row."""
    agent = state.agent(name).with_pieces([Piece((), "generated", label)] * state.rows)
    state.agents[name] = agent
    check_input(state, name, agent.histories)


def generate(
    state: State, names: Sequence[str], max_tokens: int, decoder: Decoder, label: str | None
) -> None:
    for name in names:
        begin(state, name, label)
    for name in names:
        check_result(state, name, state.agents[name].histories, ahead=max_tokens)
    active = {name: np.ones(state.rows, dtype=bool) for name in names}
    for _ in range(max_tokens):
        active = {name: decoder.write(state, name, rows) for name, rows in active.items()}
        if not any(rows.any() for rows in active.values()):
            break
        advance(state, {name: state.agents[name].ends for name in names})
