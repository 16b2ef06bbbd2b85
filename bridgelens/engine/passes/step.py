"""One pass through the model, for any number of lanes.

The model sees one flat sequence without padding, in which a token that several rows or agents
share stands once, in all layers or in those below an edit (`sequence.py`). Each lane's grid is an
index into it. Only when users' code watches the model does it get a plain padded batch instead, an
agent at a time.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from ...errors import BridgelensError
from ...models.driver import Scoring, Tap, Tokens
from ...models.sites import EMBED, UNEMBED, by_key, kind_of, layer_of, on_demand, site_name
from ...utils.devices import Gather, index, picked, picker, sent, taken
from ..state.edge import Bound
from ..state.memory import Agent, Kept, compacted
from . import kernel
from .effects import Effects
from .lane import Grid, Lane
from .sequence import FlatSequence
from .view import View


@dataclass
class Outcome:
    """What a pass gave for one lane."""

    logits: Float[Tensor, "read vocab"]
    reads: list[np.ndarray]
    """For each thread, the rows of `logits` that it asked for."""
    kept: list[tuple[int, Bound, str, Kept]]
    agent: Agent | None


@dataclass
class _Part:
    """A lane within a pass."""

    effects: Effects
    places: Grid
    """Where each cell's token lies in the flat sequence, once all tokens have joined it."""
    lineage: Grid
    edited: Grid
    """The first layer at which an edge may have changed each cell."""
    flat: Grid = field(init=False)
    """The token that stands for each cell in the current layer."""
    gathers: dict[Lane, Gather] = field(default_factory=dict)
    """For the lane and each of its bands, its part of `flat`."""
    ending: Tensor | slice = field(init=False)
    """Each row's last token."""
    last: dict[str, Tensor] | None = None
    """Their activations, if the pass ends the input of some row."""

    def within(self, grid: Grid, band: Lane) -> Int[np.ndarray, " cell"]:
        return grid[band.rows, : band.shape[1]].ravel()

    def grid(self, x: Tokens, band: Lane) -> Float[Tensor, "rows column ..."]:
        if band not in self.gathers:
            self.gathers[band] = Gather(self.within(self.flat, band), x.device)
        return self.gathers[band](x).unflatten(0, band.shape)


class Step(Tap):
    """Its lanes may belong to different contexts on one model."""

    def __init__(self, lanes: Sequence[Lane], plain: bool, store: bool) -> None:
        self._model, self._store = lanes[0].model, store
        self.grad = lanes[0].state.grad and torch.is_grad_enabled()
        self._phases: tuple[str, ...] = ("edit", "keep")
        effects = [Effects(lane, self.grad, plain) for lane in lanes]
        late = self._model._joins_late and not (plain or self.grad)
        self._sequence = sequence = FlatSequence(effects, plain, late)
        parts = list(map(_Part, effects, sequence.places, sequence.lineage, sequence.edited))
        self._parts, self._bands = parts, [(p, view) for p in parts for view in p.effects.views]
        self.view = parts[0].effects.view
        self._watched = {site for p in parts for site in (*p.effects.editors, *p.effects.keepers)}
        self.demanded = sorted(filter(on_demand, self._watched))
        self._reached: set[str] = set()

        last = self._model.n_layers - 1
        outputs = {site_name("mlp_out", last), site_name("resid_post", last), UNEMBED}
        self.reads_only = not plain and not outputs & self._watched

        def tensor(array: np.ndarray) -> Tensor:
            return sent(array, self._model.device)

        def banded(grid: Callable[[_Part], Grid]) -> Int[np.ndarray, " cell"]:
            return np.concatenate([p.within(grid(p), view.lane) for p, view in self._bands])

        # The first cell that holds a token stands for it. In a plain batch padding has tokens too.
        cells = banded(lambda part: part.places)
        real = np.flatnonzero(cells >= 0)
        self._cells = real[np.unique(cells[real], return_index=True)[1]]
        first = self._cells[: sequence.count(0)]
        self.joining = len(self._cells) - len(first)
        shape = lanes[0].shape if plain else (-1, 1) if self.joining else (1, -1)
        ids, positions = (
            banded(lambda p: p.effects.lane.ids),
            banded(lambda p: p.effects.lane.position),
        )
        self.ids, self.positions = (
            tensor(x[first].clip(min=0)).view(shape) for x in (ids, positions)
        )
        reads = [
            [
                part.places[t.row, path[len(path) - t.reads :]]
                for t, path in zip(lane.threads, lane.paths, strict=True)
            ]
            for part, lane in zip(parts, lanes, strict=True)
        ]
        unembedded = np.unique(np.concatenate([read for lane in reads for read in lane]))
        self.reads = tensor(unembedded)
        self._reads = [[np.searchsorted(unembedded, read) for read in lane] for lane in reads]
        # A slice would keep all of a long input's activations alive, so only a tick takes one.
        self._is_tick = not plain and all(lane.shape[1] == 1 for lane in lanes)
        for part, lane in zip(parts, lanes, strict=True):
            if store and any(thread.reads for thread in lane.threads):
                part.last = {}
        self._layer = 0
        self._regroup(len(first))

    def _regroup(self, count: int) -> None:
        """Points every index at the first `count` tokens of the sequence."""
        device = self._model.device
        for part in self._parts:
            flat = self._sequence.among(count, part.places)
            if self._layer and np.array_equal(flat, part.flat):
                continue
            part.flat, part.gathers = flat, {}
            if part.last is not None:
                ends = _at_end(flat, part.effects.lane).clip(min=0)
                part.ending = (picker if self._is_tick else sent)(ends, device)
        # A band need not attend while all of its tokens are computed in other bands.
        sizes = np.array([view.lane.valid.size for _, view in self._bands])
        bands = np.searchsorted(sizes.cumsum(), self._cells[:count], side="right")
        self._attending = np.bincount(bands, minlength=len(sizes)) > 0
        skipped = (sizes * ~self._attending).cumsum()
        self._first = picker(self._cells[:count] - skipped[bands], device)

    def _join(self, layer: int, x: Tokens) -> Tokens:
        """Adds the tokens that have to be computed apart from this layer on."""
        self._layer, sequence = layer, self._sequence
        if (count := sequence.count(layer)) == len(x):
            return x
        self._regroup(count)
        self.origins = sent(sequence.among(len(self.ids), np.arange(count)), x.device)
        return taken(x, sequence.among(len(x), np.arange(count)))

    def run(self) -> list[Outcome]:
        logits = self._model._driver.run(self)
        if missed := [s for s in self.demanded if s not in self._reached and not by_key(s)]:
            raise BridgelensError(f"This model's forward pass never reaches {missed[0]}.")
        usage = self._model.usage
        usage.tokens += self.ids.numel() + self.joining
        usage.passes += 1
        usage.stored_bytes += sum(view.stored_bytes for _, view in self._bands)
        return [
            Outcome(
                logits,
                reads,
                part.effects.kept,
                _advanced(part, logits, reads) if self._store else None,
            )
            for part, reads in zip(self._parts, self._reads, strict=True)
        ]

    @contextmanager
    def only(self, phase: str) -> Iterator[None]:
        """Splits a site's work in two, for a driver that runs users' hooks in between."""
        self._phases, both = (phase,), self._phases
        yield
        self._phases = both

    def site(self, name: str, x: Tokens) -> Tokens:
        self._reached.add(name)
        if kind_of(name) == "resid_post":
            x = self._join(layer_of(name) + 1, x)
        if "edit" in self._phases:
            x = self._embed(x) if name == EMBED else x
            x = self._edit(name, x) if name in self._watched else x
        if "keep" in self._phases:
            for part in self._parts:
                if name in self._watched:
                    part.effects.keep(name, lambda cells, flat=part.flat: taken(x, flat[cells]))  # type: ignore[misc]
                if part.last is not None:
                    part.last[name] = picked(x, part.ending)
        return x

    def _embed(self, x: Tokens) -> Tokens:
        given = {
            int(part.flat[cell]): vector
            for part in self._parts
            for cell, vector in part.effects.lane.vectors.items()
        }
        if given:
            x = x.clone()
            x[list(given)] = torch.stack(list(given.values())).to(x)
        return x

    def _edit(self, name: str, x: Tokens) -> Tokens:
        places, values = [], []
        for part in self._parts:
            if name in part.effects.editors:
                edited = part.effects.edit(name, part.grid(x, part.effects.lane))
                # The other cells are unchanged, and may share their tokens.
                cells = np.nonzero(part.effects.lane.valid & (part.edited <= self._layer))
                places.append(part.flat[cells])
                values.append(taken(edited, *cells))
        return x.index_put(index(x, np.concatenate(places)), torch.cat(values)) if places else x

    def scores(self, layer: int, scores: kernel.Weights) -> kernel.Weights:
        """The site of the scores, for a driver that computes attention itself."""
        return self._parts[0].effects.at_scores(layer, scores)

    def pattern(self, layer: int, weights: kernel.Weights) -> kernel.Weights:
        """The pattern and beta sites, for a driver that computes attention itself."""
        effects = self._parts[0].effects
        if "edit" in self._phases:
            weights = effects.edit_pattern(layer, weights)
        if "keep" in self._phases:
            effects.keep_pattern(layer, weights)
        return weights

    def attend(
        self, layer: int, q: Tokens, k: Tokens, v: Tokens, scoring: Scoring, window: int | None
    ) -> Tokens:
        outputs = []
        for (part, view), is_needed in zip(self._bands, self._attending, strict=True):
            attends = is_needed or part.effects.keeps_attention(layer)
            if attends or self._store:
                keys, values = (part.grid(x, view.lane).transpose(1, 2) for x in (k, v))
                view.read(layer, keys, values, window, self._store)
            if attends:
                queries = part.grid(q, view.lane).transpose(1, 2)
                z = part.effects.attend(layer, queries, view, scoring)
                outputs += [z.transpose(1, 2).flatten(0, 1)] if is_needed else []
        return picked(outputs[0] if len(outputs) == 1 else torch.cat(outputs), self._first)


def _at_end(grid: Grid, lane: Lane) -> np.ndarray:
    """Each row's entry for its last new token, in a lane with at most one thread a row."""
    return grid[np.arange(len(grid)), lane.valid.sum(axis=1) - 1]


def _advanced(part: _Part, logits: Tensor, reads: Sequence[np.ndarray]) -> Agent:
    lane = part.effects.lane
    agent, added = lane.agent, lane.valid.sum(axis=1)
    views = part.effects.views
    held = (segment for segment in agent.segments if all(segment is not v.tail for v in views))
    agent = replace(
        agent,
        segments=compacted((*held, *map(View.segment, views))),
        lengths=agent.lengths + added,
        next_position=agent.next_position + added,
        lineage=np.where(added > 0, _at_end(part.lineage, lane), agent.lineage),
    )
    if part.last is None:
        return agent
    read = np.full(len(added), -1)
    for thread, rows in zip(lane.threads, reads, strict=True):
        read[thread.row] = rows[-1] if thread.reads else -1
    stale = np.flatnonzero(read < 0)

    def merged(new: Tensor, old: Tensor | None) -> Tensor:
        if old is None or not len(stale):
            return new
        return new.index_put(index(new, stale), taken(old, stale))

    last = {
        site: merged(new, agent.last.get(site))
        for site, new in part.last.items()
        if site in agent.last or not (len(stale) and agent.last)
    }
    return replace(agent, logits=merged(taken(logits, read.clip(min=0)), agent.logits), last=last)
