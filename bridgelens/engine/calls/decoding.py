"""Choosing tokens, and generating in lockstep."""

from __future__ import annotations

import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from ...errors import BridgelensError
from ...models.loaded import Loaded
from ...utils.devices import has_float64, index, send
from ..passes import planned
from ..passes.interleaving import is_shared
from ..state.edge import Scorer
from ..state.kv_cache import Chunk
from ..state.state import State
from .audit import check_input, check_result, check_upstream
from .sampling import Sampler
from .schedule import advance, place, with_placed


@dataclass(frozen=True)
class Decoder:
    stop: bool | Sequence[int] = False
    """True for each model's own stop tokens, False to mask those, or ids."""
    sampler: Sampler = field(default_factory=Sampler)
    seeds: Sequence[tuple[int, ...]] = ()
    """One per row."""
    logprobs: dict[str, list[Float[Tensor, " rows"]]] | None = None
    """If wanted: by agent, the model's log-probability of the tokens chosen at each step."""

    def stops(self, model: Loaded) -> Sequence[int]:
        return model.stop_ids if self.stop is True else self.stop or ()

    @torch.no_grad()
    def write(self, state: State, name: str, active: Bool[np.ndarray, " rows"]) -> np.ndarray:
        """Adds the next token to each active row's history. Returns the rows that did not stop."""
        agent, model = state.agents[name], state.models[name]
        assert agent.logits is not None
        logits = raw = agent.logits if has_float64(agent.logits.device) else agent.logits.cpu()
        if self.stop is False and (banned := model.stop_ids):
            logits = logits.index_fill(1, send(np.array(banned), logits.device), -torch.inf)
        if self.sampler.penalty or self.sampler.processors:
            logits = self.sampler.process_logits(model, with_placed(state, name), logits)
        best, picked = logits.max(dim=-1)
        if self.sampler.temperature:
            # Each draw has its own stream, so no row depends on the batch or on earlier calls.
            salt = zlib.crc32(name.encode())
            streams = zip(self.seeds, agent.lengths, strict=True)
            draws = [np.random.default_rng([*seed, salt, at]).random() for seed, at in streams]
            mass = self.sampler.probabilities(logits).cumsum(dim=-1)
            limits = send(np.array(draws), mass.device)[:, None] * mass[:, -1:]
            picked = torch.searchsorted(mass, limits, right=True)[:, 0]
        # This is the only wait for the device in a decoding step.
        tokens = picked.where(best > -torch.inf, -1).cpu().numpy()
        if (tokens[active] < 0).any():
            raise BridgelensError(
                f"The logits of {name!r} are NaN or rule out every token. Lower the gain or weight "
                "of the edges, check any logits_processor, or load the model in float32."
            )
        active = active & (tokens[:, None] != np.array(self.stops(model))).all(axis=1)
        chosen = [int(token) if on else None for token, on in zip(tokens, active, strict=True)]
        state.agents[name] = agent = agent.with_tokens(chosen)
        if self.logprobs is not None:
            logs = raw.log_softmax(dim=-1).take_along_dim(
                picked.clamp(max=raw.shape[1] - 1)[:, None], 1
            )
            self.logprobs.setdefault(name, []).append(logs[:, 0])
        if self.sampler.stop_strings:
            for row, history in enumerate(with_placed(state, name)):
                active[row] = active[row] and not self.sampler.ends(model, history)
        return active


def begin(state: State, name: str, label: str | None = None) -> None:
    """Opens a generated chunk in each row."""
    agent = state.agent(name).with_chunks([Chunk((), "generated", label)] * state.rows)
    state.agents[name] = agent
    check_input(state, name, agent.histories)


def generate(
    state: State, names: Sequence[str], max_tokens: int, decoder: Decoder, label: str | None
) -> dict[str, list[Float[np.ndarray, " rows"]]]:
    """Returns the scores of each step, for the agents that have a monitor."""
    monitors = {name: _Monitoring(state, name) for name in names if state.acting(Scorer, name)}
    for name in names:
        # A row that can stop may never reach the end of the context.
        model = state.models[name]
        can_stop = decoder.stops(model) or decoder.sampler.stop_strings or name in monitors
        room = model._limit - (0 if can_stop else state.agents[name].next_position.max())
        if max_tokens > room:
            raise BridgelensError(
                f"max_tokens={max_tokens} would take {name!r} past the model's context of "
                f"{model._limit} tokens. Give at most {room}."
            )
        begin(state, name, label)
    for name in names:
        check_result(state, name, state.agents[name].histories, ahead=max_tokens)
        check_upstream(state, name)
    active = {name: np.ones(state.rows, dtype=bool) for name in names}
    left, is_alone = max_tokens, len(names) == 1 and not is_shared()
    while left and any(rows.any() for rows in active.values()):
        if is_alone:
            place(state, first := names[0])
        if is_alone and (steps := planned.plan(state, first, active[first], left)):
            active[first] = _follow(steps, decoder, active[first], monitors.get(first))
            left -= steps.count
        else:
            active = {name: decoder.write(state, name, rows) for name, rows in active.items()}
            left -= 1
        advance(state, {name: state.agents[name].ends for name in names})
        for name, monitor in monitors.items():
            active[name] &= ~monitor.after_pass(state)
    return {name: monitor.scores for name, monitor in monitors.items()}


def _follow(
    steps: planned.Plan, decoder: Decoder, active: np.ndarray, monitor: _Monitoring | None
) -> Bool[np.ndarray, " rows"]:
    """Generates a plan's tokens, and returns the rows that have not ended.

    Each row's last token is left to a usual pass, which also keeps what later calls need of it.
    """
    state, name, run = steps.state, steps.name, planned.run_step
    if steps.model._compiled is not None:
        from ..passes.compiled import Compiled

        run = Compiled()
    before = state.agents[name]
    active = decoder.write(state, name, active)
    while steps.done + 1 < steps.count and active.any():
        agent = state.agents[name]
        ends = agent.ends
        fresh = zip(agent.histories, ends > agent.lengths, strict=True)
        ids = np.array([history[-1].ids[-1] if is_new else 0 for history, is_new in fresh])
        logits, kept = steps.step(ids, run)
        state.agents[name] = replace(agent, logits=logits, lengths=ends)
        if monitor:
            active = active & ~monitor.step(kept[monitor.site])
        active = decoder.write(state, name, active)
    steps.store((state.agents[name].ends - before.lengths - 1).clip(min=0))
    # A row that got no token keeps the logits that it had.
    state.agents[name] = replace(state.agents[name], logits=before.logits)
    return active


class _Monitoring:
    """One agent's monitor, for the length of one generation."""

    def __init__(self, state: State, name: str) -> None:
        first, *more = state.acting(Scorer, name)
        if more:
            raise BridgelensError(f"{name!r} has several monitors. Give each a fork of its own.")
        self._name, (self.site,), self._score = name, first.sites, first.edge.start()
        self._limit = np.inf if first.edge.stop_above is None else first.edge.stop_above
        self.scores: list[Float[np.ndarray, " rows"]] = []

    def after_pass(self, state: State) -> Bool[np.ndarray, " rows"]:
        (bound,) = state.acting(Scorer, self._name)
        if not (kept := bound.kept.get(self.site)):  # Every row ended at once.
            return np.zeros(state.rows, dtype=bool)
        x = kept[-1].values.to_dense()
        return self.step(
            x.new_zeros(state.rows, *x.shape[1:]).index_put(index(x, kept[-1].rows), x)
        )

    @torch.no_grad()
    def step(self, x: Float[Tensor, "rows ..."]) -> Bool[np.ndarray, " rows"]:
        """Scores each row's latest token, and returns the rows that must end."""
        self.scores.append(self._score(x.flatten(1).float()))
        return self.scores[-1] >= self._limit
