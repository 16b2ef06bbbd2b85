"""A run of decoding steps that is planned once, and then needs little work from the host.

Which tokens an edge acts on, and which keys each token sees, seldom depend on what is generated.
So the usual code lays out a block of tokens that are not chosen yet, and each step takes one column
of that layout. Its keys and values go into buffers of a fixed shape.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from ...errors import BridgelensError
from ...models.backend import Callbacks, Scoring, Tokens
from ...models.sites import IN_ATTENTION, kind_of, on_demand
from ...utils.devices import send, take_at
from ..state.edge import EdgeState, Recorder
from ..state.kv_cache import Kept, PerRow, Segment, compact, new_prefix_ids
from ..state.state import State
from . import kernel
from .agent_batch import AgentBatch, TokenSeq
from .effects import Effects

Edit = Callable[[Tensor], Tensor]
STEPS = 64
_FEWEST = 4
"""For fewer steps, filling the buffers costs more than it saves."""
_BIAS, _BUFFERS = 2**24, 2**28
"""How many numbers a plan may hold. Beyond that, attention takes longer than the host anyway."""


@dataclass
class Step(Callbacks):
    """One token for each row. All that it reads is tensors, so that it can be compiled."""

    ids: Int[Tensor, "rows 1"]
    positions: Int[Tensor, "rows 1"]
    slot: Int[Tensor, " 1"]
    """The buffers' column for this step."""
    reads: Int[Tensor, " rows"]
    biases: Sequence[kernel.Bias]
    buffers: Sequence[tuple[Tensor, Tensor]]
    cases: Sequence[int]
    """Which bias each layer has."""
    edits: Mapping[str, Edit]
    keeps: Sequence[str]
    kept: dict[str, Tensor] = field(default_factory=dict)
    is_decoding = is_step = True

    def __post_init__(self) -> None:
        self.sites = frozenset([*self.edits, *self.keeps])
        self.demanded = sorted(filter(on_demand, self.sites))
        self._by_case = [(self.slot.to(bias.device), list[Tensor]()) for bias in self.biases]

    def site(self, name: str, x: Tokens, phase: str = "") -> Tokens:
        if phase != "keep" and name in self.edits:
            x = self.edits[name](x[:, None])[:, 0]
        if phase != "edit" and name in self.keeps:
            self.kept[name] = x.clone()
        return x

    def attend(
        self, layer: int, q: Tokens, k: Tokens, v: Tokens, scoring: Scoring, window: int | None
    ) -> Tokens:
        (keys, values), case = self.buffers[layer], self.cases[layer]
        slot, folded = self._by_case[case]
        keys.index_copy_(2, slot, k)
        values.index_copy_(2, slot, v)
        reading = kernel.KeyBlocks([keys], [values], self.biases[case], 0, {}, folded)
        return kernel.attend_step(q, reading, scoring)


class Plan:
    """The next `count` steps of one agent. The buffers' first columns are theirs."""

    def __init__(self, state: State, name: str, effects: Effects) -> None:
        self.state, self.name, self.effects, self.batch = state, name, effects, effects.batch
        self.model, self.count = self.batch.model, self.batch.shape[1]
        self.done, device = 0, self.model.device
        self._positions = send(self.batch.position, device)
        self._slots, self._rows = (torch.arange(n, device=device) for n in self.batch.shape[::-1])
        self._kept: list[Mapping[str, Tensor]] = []
        self.buffers: list[tuple[Tensor, Tensor]] = []
        self.biases: list[kernel.Bias] = []
        self.cases: list[int] = []
        seen: list[Tensor] = []
        held, view, backend = self.batch.agent.segments[0], effects.view, self.model._backend
        for layer, window in enumerate(backend.windows):
            kept = backend.sites.by_layer[layer].keys_from
            assert kept is not None
            like = held.keys[kept], held.values[kept]
            room = [x.new_zeros(state.rows, x.shape[1], self.count, x.shape[3]) for x in like]
            reading = view.read(layer, room[0], room[1], window, store=False)
            keys, values = (self._joined(x) for x in (reading.keys, reading.values))
            self.buffers.append((keys, values))
            if not any(bias is reading.bias for bias in seen):
                seen.append(reading.bias)
                self.biases.append(reading.bias.roll(self.count, dims=-1))
            self.cases.append([bias is reading.bias for bias in seen].index(True))

    def _joined(self, blocks: Sequence[Tensor]) -> Tensor:
        tail, room = blocks[-1].tensor_split([-self.count], dim=2)
        return torch.cat([room, *blocks[:-1], tail], dim=2)

    def column(self) -> Effects:
        """What the edges are given in the current step."""
        effects, at = copy.copy(self.effects), np.s_[:, self.done : self.done + 1]
        batch = effects.batch = copy.copy(self.batch)
        for grid in ("index", "valid", "position", "step"):
            setattr(batch, grid, getattr(batch, grid)[at])
        batch.marks = {bound: marks[at] for bound, marks in batch.marks.items()}
        return effects

    def step(
        self, ids: Int[np.ndarray, " rows"], run: Callable[[Plan, Step], Tensor]
    ) -> tuple[Float[Tensor, "rows vocab"], Mapping[str, Tensor]]:
        """Returns the logits after these tokens, and their activations at the kept sites."""
        now, effects = slice(self.done, self.done + 1), self.column()
        step = Step(
            send(ids[:, None], self.model.device),
            self._positions[:, now],
            self._slots[now],
            self._rows,
            [bias[:, :, now] for bias in self.biases],
            self.buffers,
            self.cases,
            {site: lambda x, site=site: effects.edit(site, x) for site in effects.editors},
            list(effects.keepers),
        )
        logits = run(self, step)
        self.done += 1
        self._kept.append(step.kept)
        self.model.usage.tokens += len(ids)
        self.model.usage.passes += 1
        return logits, step.kept

    def store(self, counts: PerRow) -> None:
        """Adds each row's first so many steps to the agent's KV cache, and to what edges keep."""
        state, batch, before, width = self.state, self.batch, self.batch.agent, int(counts.max())
        agent = replace(state.agents[self.name], lengths=before.lengths + counts)
        if width:
            held, is_real = before.segments[0], np.arange(width) < counts[:, None]
            keys, values = (
                tuple(
                    # A mask would not hide a NaN from a row that has ended.
                    both[side][:, :, :width].where(send(is_real, like.device)[:, None, :, None], 0)
                    if like.shape[1]
                    else like.new_empty(len(counts), 0, width, 0)
                    for both, like in zip(self.buffers, layers, strict=True)
                )
                for side, layers in enumerate((held.keys, held.values))
            )
            index = np.where(is_real, batch.index[:, :width], -1)
            position = np.where(is_real, batch.position[:, :width], 0)
            new = Segment(keys, values, index, position, growing=True, owner=state.owner)
            self.model.usage.stored_bytes += sum(x.nbytes for x in (*keys, *values))
            agent = replace(
                agent,
                segments=compact((*before.segments, new)),
                next_position=before.next_position + counts,
                prefix_id=np.where(counts > 0, new_prefix_ids(len(counts)), before.prefix_id),
            )
            self._store_kept(counts)
        state.agents[self.name] = agent

    def _store_kept(self, counts: PerRow) -> None:
        state = self.state
        numbers = {bound.identity: number for number, bound in enumerate(state.edges)}
        for site, keepers in self.effects.keepers.items():
            values = torch.stack([kept[site] for kept in self._kept], dim=1)
            for _, bound, (rows, columns) in keepers:
                if (is_done := columns < counts[rows]).any():
                    cells = rows[is_done], columns[is_done]
                    kept = Kept(
                        cells[0], self.batch.index[cells], take_at(values, *cells), cells[0] * 0
                    )
                    state.keep(numbers[bound.identity], site, kept)


def run_step(plan: Plan, step: Step) -> Tensor:
    return plan.model._backend.run(step)


def plan(state: State, name: str, active: Bool[np.ndarray, " rows"], most: int) -> Plan | None:
    """Plans up to `most` steps of the active rows, or returns None if they need the usual path."""
    agent, model = state.agents[name], state.models[name]
    mine = [bound for bound in state.edges if name in (bound.target, bound.edge._keeps)]
    if state.grad or state.plain or model._backend.mixers or not all(map(_allows_plan, mine)):
        return None
    read = [state.agents[x] for x in (name, *(b.source for b in mine)) if x in state.agents]
    segments = [segment for one in read for segment in one.segments]
    keys = state.rows * sum(segment.index.shape[1] for segment in segments)
    width = sum(x.shape[1] * x.shape[3] for x in (*segments[0].keys, *segments[0].values))
    by_head = any(vars(b.edge).get("heads") or (b.source and b.edge._tensors) for b in mine)
    biases = model.n_heads * model.n_layers if by_head else 1
    room = model._limit - int(agent.next_position[active].max())
    count = min(most, STEPS, room, _BIAS // (keys * biases))
    is_large = keys * width > _BUFFERS and model._compiled is None
    if count < _FEWEST or is_large or any(segment.stored is not None for segment in segments):
        return None
    seqs = [
        TokenSeq(row, (*past, replace(last, ids=(*last.ids, *[0] * count))), int(held) + count)
        for row, ((*past, last), held) in enumerate(
            zip(agent.histories, agent.lengths, strict=True)
        )
        if active[row]
    ]
    try:
        return Plan(state, name, Effects(AgentBatch(state, name, seqs), grad=False, plain=True))
    except BridgelensError:  # It may be about a token that will never be generated.
        return None


def _allows_plan(bound: EdgeState) -> bool:
    edge, sites = bound.edge, {*bound.sites, *bound.sites.values()}
    runs_code = edge._holds_code and not isinstance(edge, Recorder)
    in_attention = any(kind_of(site) in (*IN_ATTENTION, "rot_q", "rot_k") for site in sites)
    return not edge._lasting or (edge._is_plannable and not (runs_code or in_attention))
