"""One pass through the model, for any number of batches.

The model sees one flat sequence without padding, in which a token that several rows or agents
share stands once, in all layers or in those below an edit (`sequence.py`). Each batch's grid is an
index into it. Only when users' code watches the model does it get a plain padded batch instead, an
agent at a time.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from ...errors import BridgelensError
from ...models.backend import Callbacks, Scoring, Tokens
from ...models.recurrent import RecurrentMixer, States
from ...models.sites import EMBED, IN_ATTENTION, by_key, kind_of, layer_of, on_demand
from ...utils.devices import Gather, index, pick_rows, picker, round_length, send, take_at
from ..state.edge import EdgeState
from ..state.kv_cache import Agent, Kept, Replay, compact
from ..state.recurrence import Chains, Row, gather
from . import kernel
from .agent_batch import AgentBatch, Grid
from .effects import Effects
from .sequence import FlatSequence
from .view import View

_BEFORE_MLP = ("resid_pre", "q", "k", "v", "attn_scores", "pattern", "beta", "z", "attn_out")


@dataclass
class Outcome:
    """What a pass gave for one batch."""

    logits: Float[Tensor, "read vocab"]
    reads: list[np.ndarray]
    """For each sequence, the rows of `logits` that it asked for."""
    kept: list[tuple[int, EdgeState, str, Kept]]
    agent: Agent | None


@dataclass
class _Part:
    """A batch within a pass."""

    effects: Effects
    places: Grid
    """Where each cell's token lies in the flat sequence, once all tokens have joined it."""
    prefix_id: Grid
    edited: Grid
    """The first layer at which an edge may have changed each cell."""
    flat: Grid = field(init=False)
    """The token that stands for each cell in the current layer."""
    gathers: dict[AgentBatch, Gather] = field(default_factory=dict)
    """For the batch and each of its buckets, its part of `flat`."""
    ending: Tensor | slice = field(init=False)
    """Each row's last token."""
    last: dict[str, Tensor] | None = None
    """Their activations, if the pass ends the input of some row."""
    states: dict[int, States] = field(default_factory=dict)
    """By recurrent layer, each row's states after the pass."""
    mixer_inputs: dict[int, Kept] = field(default_factory=dict)

    def within(self, grid: Grid, bucket: AgentBatch) -> Int[np.ndarray, " cell"]:
        return grid[bucket.rows, : bucket.shape[1]].ravel()

    def grid(self, x: Tokens, bucket: AgentBatch) -> Float[Tensor, "rows column ..."]:
        if bucket not in self.gathers:
            self.gathers[bucket] = Gather(self.within(self.flat, bucket), x.device)
        return self.gathers[bucket](x).unflatten(0, bucket.shape)


class ForwardPass(Callbacks):
    """One forward pass over agent batches, which may belong to different contexts on one model."""

    _chains: Chains | None

    def __init__(self, batches: Sequence[AgentBatch], plain: bool, store: bool) -> None:
        self._model, self._store = batches[0].model, store
        self.grad = batches[0].state.grad and torch.is_grad_enabled()
        self.depth = batches[0].state.depth
        effects = [Effects(batch, self.grad, plain) for batch in batches]
        late = self._model._joins_late and not (plain or self.grad)
        self._sequence = sequence = FlatSequence(effects, plain, late)
        parts = list(map(_Part, effects, sequence.places, sequence.prefix_id, sequence.edited))
        self._parts, self._buckets = parts, [(p, view) for p in parts for view in p.effects.views]
        self.view = parts[0].effects.view
        sites = self._model._backend.sites
        named = {site for p in parts for site in (*p.effects.editors, *p.effects.keepers)}
        # An edge that adds a site also runs the edges there.
        self._watched = {site for site in named if site in sites.named or site in sites.modules}
        self.demanded = sorted(filter(on_demand, self._watched))
        self._reached: set[str] = set()

        late_sites = (s for s in self._watched if sites.first_changed(s) >= sites.layers - 1)
        self.reads_only = not plain and all(kind_of(site) in _BEFORE_MLP for site in late_sites)

        def tensor(array: np.ndarray) -> Tensor:
            return send(array, self._model.device)

        def by_bucket(grid: Callable[[_Part], Grid]) -> Int[np.ndarray, " cell"]:
            return np.concatenate([p.within(grid(p), view.batch) for p, view in self._buckets])

        # The first cell that holds a token stands for it. In a plain batch padding has tokens too.
        cells = by_bucket(lambda part: part.places)
        real = np.flatnonzero(cells >= 0)
        self._cells = real[np.unique(cells[real], return_index=True)[1]]
        self._tokens = len(self._cells)
        self.joining = self._tokens - sequence.count(0)
        if batches[0].is_rounded and not self.joining:  # Nothing reads the spare tokens.
            spare = round_length(self._tokens, 16) - self._tokens
            self._cells = np.pad(self._cells, (0, spare), mode="edge")
        first = self._cells[: len(self._cells) - self.joining]
        shape = batches[0].shape if plain else (-1, 1) if self.joining else (1, -1)
        ids, positions = (
            by_bucket(lambda p: p.effects.batch.ids),
            by_bucket(lambda p: p.effects.batch.position),
        )
        self.ids, self.positions = (
            tensor(x[first].clip(min=0)).view(shape) for x in (ids, positions)
        )
        reads = [
            [
                part.places[t.row, path[len(path) - t.reads :]]
                for t, path in zip(batch.seqs, batch.paths, strict=True)
            ]
            for part, batch in zip(parts, batches, strict=True)
        ]
        unembedded = np.unique(np.concatenate([read for batch in reads for read in batch]))
        self.reads = tensor(unembedded)
        self._reads = [[np.searchsorted(unembedded, read) for read in batch] for batch in reads]
        # A slice would keep all of a long input's activations alive, so only decoding takes one.
        self.is_decoding = not plain and all(batch.shape[1] == 1 for batch in batches)
        self.sites = frozenset(self._watched)
        for part, batch in zip(parts, batches, strict=True):
            if store and any(seq.reads for seq in batch.seqs):
                part.last = {}
                # Hooks at all sites would take much of the time of a decoding step.
                is_generating = batch.agent.histories[0][-1].kind == "generated"
                self.sites |= sites.residual if is_generating else sites.usual
            if batch.vectors:
                self.sites |= {EMBED}
        self.sites |= sites.residual if self.joining else frozenset()
        self._layer = 0
        self._regroup(len(first))
        self._is_bare_decoding = self.is_decoding and not any(
            kind_of(site) in IN_ATTENTION for site in self._watched
        )
        """Whether each row has one token, and no edge looks inside attention."""
        self._is_step = (
            self._is_bare_decoding
            and len(self._buckets) == 1
            and np.array_equal(parts[0].flat.ravel(), np.arange(len(cells)))
            and not self.joining
        )
        """Whether the sequence is just each row's next token, so that it needs no rearranging."""

    def _regroup(self, count: int) -> None:
        """Points every index at the first `count` tokens of the sequence."""
        device, self._chains = self._model.device, None
        for part in self._parts:
            flat = self._sequence.among(count, part.places)
            if self._layer and np.array_equal(flat, part.flat):
                continue
            part.flat, part.gathers = flat, {}
            if part.last is not None:
                ends = _at_end(flat, part.effects.batch).clip(min=0)
                part.ending = (picker if self.is_decoding else send)(ends, device)
        # A bucket need not attend while all of its tokens are computed in other buckets.
        sizes = np.array([view.batch.valid.size for _, view in self._buckets])
        buckets = np.searchsorted(sizes.cumsum(), self._cells[:count], side="right")
        self._attending = np.bincount(buckets, minlength=len(sizes)) > 0
        skipped = (sizes * ~self._attending).cumsum()
        self._first = picker(self._cells[:count] - skipped[buckets], device)

    def _join(self, layer: int, x: Tokens) -> Tokens:
        """Adds the tokens that have to be computed apart from this layer on."""
        self._layer, sequence = layer, self._sequence
        if (count := sequence.count(layer)) == len(x):
            return x
        self._regroup(count)
        self.origins = send(sequence.among(len(self.ids), np.arange(count)), x.device)
        return take_at(x, sequence.among(len(x), np.arange(count)))

    def run(self) -> list[Outcome]:
        logits = self._model._backend.run(self)
        if missed := [s for s in self.demanded if s not in self._reached and not by_key(s)]:
            raise BridgelensError(f"This model's forward pass never reaches {missed[0]}.")
        usage = self._model.usage
        usage.tokens += self._tokens
        usage.passes += 1
        usage.stored_bytes += sum(view.stored_bytes for _, view in self._buckets)
        return [
            Outcome(
                logits,
                reads,
                part.effects.kept,
                _advance(part, logits, reads) if self._store else None,
            )
            for part, reads in zip(self._parts, self._reads, strict=True)
        ]

    def site(self, name: str, x: Tokens, phase: str = "") -> Tokens:
        self._reached.add(name)
        if self.joining and kind_of(name) == "resid_post":
            x = self._join(layer_of(name) + 1, x)
        if phase != "keep":
            x = self._embed(x) if name == EMBED else x
            x = self._edit(name, x) if name in self._watched else x
        if phase != "edit":
            for part in self._parts:
                if name in self._watched:
                    part.effects.keep(name, lambda cells, flat=part.flat: take_at(x, flat[cells]))  # type: ignore[misc]
                if part.last is not None:
                    part.last[name] = pick_rows(x, part.ending)
        return x

    def _embed(self, x: Tokens) -> Tokens:
        given = {
            int(part.flat[cell]): vector
            for part in self._parts
            for cell, vector in part.effects.batch.vectors.items()
        }
        if given:
            x = x.clone()
            x[list(given)] = torch.stack(list(given.values())).to(x)
        return x

    def _edit(self, name: str, x: Tokens) -> Tokens:
        places, values, layer = [], [], self._model._backend.sites.first_changed(name)
        for part in self._parts:
            if name in part.effects.editors:
                edited = part.effects.edit(name, part.grid(x, part.effects.batch))
                # The other cells are unchanged, and may share their tokens.
                cells = np.nonzero(part.effects.batch.valid & (part.edited <= layer))
                places.append(part.flat[cells])
                values.append(take_at(edited, *cells))
        return x.index_put(index(x, np.concatenate(places)), torch.cat(values)) if places else x

    def scores(self, layer: int, scores: kernel.Weights) -> kernel.Weights:
        """The site of the scores, for a backend that computes attention itself."""
        return self._parts[0].effects.at_scores(layer, scores)

    def pattern(self, layer: int, weights: kernel.Weights, phase: str) -> kernel.Weights:
        """The pattern and beta sites, for a backend that computes attention itself."""
        effects = self._parts[0].effects
        if phase == "edit":
            return effects.edit_pattern(layer, weights)
        effects.keep_pattern(layer, weights)
        return weights

    def recur(self, layer: int, x: Tokens, mixer: RecurrentMixer) -> Tokens:
        first = self._parts[0]
        if self._is_step and (states := first.effects.batch.agent.states.get(layer)):
            y, first.states[layer] = mixer.run(x[:, None], states)
            y = y[:, 0]
        else:
            y = self._recur_in_chains(layer, x, mixer)
        for part in self._parts if self._store else ():
            batch = part.effects.batch
            if any(history[-1].said for history in batch.agent.histories):
                cells = np.nonzero(batch.valid)
                read = take_at(x, part.flat[cells])
                part.mixer_inputs[layer] = Kept(cells[0], batch.index[cells], read, cells[0] * 0)
        return y

    def _recur_in_chains(self, layer: int, x: Tokens, mixer: RecurrentMixer) -> Tokens:
        paths, starts = [], list[Row]()
        for part in self._parts:
            batch = part.effects.batch
            for seq, path in zip(batch.seqs, batch.paths, strict=True):
                paths.append(part.flat[seq.row, path])
                starts.append((batch.agent.states.get(layer), seq.row))
        if self._chains is None or self._chains.is_stepwise != mixer.is_stepwise:
            self._chains = Chains(paths, starts, mixer.is_stepwise)
        y, ends = self._chains.run(mixer, x, starts)
        for part in self._parts if self._store else ():
            batch = part.effects.batch
            rows = [(batch.agent.states.get(layer), row) for row in range(batch.shape[0])]
            for seq in batch.seqs:
                rows[seq.row] = ends.pop(0)
            part.states[layer] = gather(rows)
        return y

    def attend(
        self, layer: int, q: Tokens, k: Tokens, v: Tokens, scoring: Scoring, window: int | None
    ) -> Tokens:
        if self._is_step:
            reading = self.view.read(layer, k[:, :, None], v[:, :, None], window, self._store)
            return kernel.attend_step(q[:, :, None], reading, scoring)[:, 0]
        outputs, asking, readings = [], [], []
        for (part, view), is_needed in zip(self._buckets, self._attending, strict=True):
            attends = is_needed or part.effects.keeps_attention(layer)
            if attends or self._store:
                keys, values = (part.grid(x, view.batch).transpose(1, 2) for x in (k, v))
                view.read(layer, keys, values, window, self._store)
            if not attends:
                continue
            queries = part.grid(q, view.batch).transpose(1, 2)
            if self._is_bare_decoding and not self.grad:
                asking.append(queries)
                readings.append(view.reading)
            else:
                z = part.effects.attend(layer, queries, view, scoring)
                outputs += [z] if is_needed else []
        outputs += kernel.attend_forks(asking, readings, scoring)
        flat = [z.transpose(1, 2).flatten(0, 1) for z in outputs]
        return pick_rows(flat[0] if len(flat) == 1 else torch.cat(flat), self._first)


def _at_end(grid: Grid, batch: AgentBatch) -> np.ndarray:
    """Each row's entry for its last new token, in a batch with at most one sequence a row."""
    return grid[np.arange(len(grid)), batch.valid.sum(axis=1) - 1]


def _replay(before: Agent, inputs: dict[int, Kept]) -> Replay | None:
    if not inputs:
        return None
    replay, chunks = before.replay, len(before.histories[0])
    if replay is None or replay.chunks != chunks:
        replay = Replay(chunks, before.lengths, before.states, {})
    return replace(replay, inputs={n: (*replay.inputs.get(n, ()), x) for n, x in inputs.items()})


def _advance(part: _Part, logits: Tensor, reads: Sequence[np.ndarray]) -> Agent:
    batch = part.effects.batch
    agent, added = batch.agent, batch.valid.sum(axis=1)
    views = part.effects.views
    held = (segment for segment in agent.segments if all(segment is not v.tail for v in views))
    agent = replace(
        agent,
        segments=compact((*held, *map(View.segment, views))),
        lengths=agent.lengths + added,
        next_position=agent.next_position + added,
        prefix_id=np.where(added > 0, _at_end(part.prefix_id, batch), agent.prefix_id),
        states=part.states,
        replay=_replay(agent, part.mixer_inputs),
    )
    if part.last is None:
        return agent
    read = np.full(len(added), -1)
    for seq, rows in zip(batch.seqs, reads, strict=True):
        read[seq.row] = rows[-1] if seq.reads else -1
    stale = np.flatnonzero(read < 0)

    def merged(new: Tensor, old: Tensor | None) -> Tensor:
        if old is None or not len(stale):
            return new
        return new.index_put(index(new, stale), take_at(old, stale))

    last = {
        site: merged(new, agent.last.get(site))
        for site, new in part.last.items()
        if site in agent.last or not (len(stale) and agent.last)
    }
    return replace(agent, logits=merged(take_at(logits, read.clip(min=0)), agent.logits), last=last)
