"""What an agent holds. It is immutable, so forks share it and a failed call loses nothing."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from operator import attrgetter
from typing import Any, TypeAlias

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from ...models.recurrent import States
from ...models.template import Template
from ...utils.devices import Gather, take_at
from .gradients import Origin

EMBEDDING = -1
"""The id of a token that was given as an embedding."""
SKIPPED = "skipped"
"""The kind of the empty chunk of a row that got nothing in a feed."""
PREFIX_IDS = itertools.count(1)  # Two tokens share an id only if their whole pasts are the same.
_MANY, _LONG = 6, 1024
"""So many segments in a row are joined, if each has fewer columns than that."""

PerRow: TypeAlias = Int[np.ndarray, " rows"]
Rows: TypeAlias = Int[np.ndarray, " some"]
"""The numbers of some rows, in rising order."""


@dataclass(frozen=True, eq=False)
class Said:
    """A chat up to the end of one call. Its content is text, with slots for ids and embeddings."""

    messages: tuple[dict[str, Any], ...]
    """Without the earlier turns that cannot affect how the chat goes on."""
    slots: tuple[Any, ...]
    template: Template
    """The one that renders it, with any tools that the agent was given."""
    tokens_of: Callable[[str], Sequence[int]] = lambda role: ()
    """Gives the tokens of the latest call that hold the content of a role's messages."""


@dataclass(frozen=True)
class Chunk:
    """One row's tokens from one call."""

    ids: tuple[int, ...]
    kind: str = "fed"
    label: str | None = None
    vectors: Mapping[int, Float[Tensor, " width"]] = field(default_factory=dict)
    """The embeddings, by their place in `ids`."""
    said: Said | None = None
    replaces: int = 0
    """How many tokens were rolled back from the end of the KV cache before this chunk."""


History: TypeAlias = tuple[Chunk, ...]
_IDS = attrgetter("ids")


def length(history: Sequence[Chunk]) -> int:
    return sum(map(len, map(_IDS, history)))


def truncate(history: History, count: int) -> History:
    """The history as it was when it had `count` tokens."""
    ends = itertools.accumulate(len(chunk.ids) for chunk in history)
    return tuple(
        chunk if end <= count else replace(chunk, ids=chunk.ids[: count - end])
        for chunk, end in zip(history, ends, strict=True)
    )


def ids_of(history: Sequence[Chunk]) -> list[int]:
    return list(itertools.chain.from_iterable(chunk.ids for chunk in history))


def real_ids(history: Sequence[Chunk]) -> list[int]:
    """Without the embeddings."""
    return [token for token in ids_of(history) if token != EMBEDDING]


@dataclass(frozen=True, eq=False)
class Segment:
    """Rotated keys and values, by layer, for a stretch of an agent's tokens.

    A layer that has none of its own holds tensors with no heads.
    """

    keys: Sequence[Float[Tensor, "stored key_head column d"]]
    values: Sequence[Float[Tensor, "stored key_head column d"]]
    index: Int[np.ndarray, "rows column"]
    """Which of the agent's tokens each column holds, or -1 for padding."""
    position: Int[np.ndarray, "rows column"]
    """The position that the model saw."""
    growing: bool = False
    """Whether it is a tail of short inputs, to which the next one is joined."""
    stored: Rows | None = None
    """The rows that its keys and values are of, if not all. The others have only padding."""
    owner: object = None
    """Stands for the context that computed it."""

    @property
    def rows(self) -> Rows:
        return np.arange(len(self.index)) if self.stored is None else self.stored

    @cached_property
    def has(self) -> Bool[np.ndarray, " rows"]:
        return np.isin(np.arange(len(self.index)), self.rows)

    def of_rows(self, rows: Rows) -> Segment:
        """As if there were only these rows. One that it lacks is all padding."""
        if self.stored is None and len(rows) == len(self.index):
            return self
        at = np.where(self.has[rows], np.searchsorted(self.rows, rows), -1)
        keys, values = _Picked(self.keys, at), _Picked(self.values, at)
        return Segment(keys, values, self.index[rows], self.position[rows], self.growing)

    def among(self, rows: Rows, count: int) -> Segment:
        """Undoes `of_rows`: its rows are these, of `count` in all."""
        if len(rows) == count:
            return self
        shape = count, self.index.shape[1]
        index, position = np.full(shape, -1), np.zeros(shape, dtype=np.int64)
        index[rows], position[rows] = self.index, self.position
        return replace(self, index=index, position=position, stored=rows)


class _Picked(Sequence[Tensor]):
    """Some rows of each layer's tensor. Any copy is made when that layer needs it."""

    def __init__(self, layers: Sequence[Tensor], at: Int[np.ndarray, " row"]) -> None:
        self._layers, self._gather = layers, Gather(at, layers[0].device)

    def __len__(self) -> int:
        return len(self._layers)

    def __getitem__(self, layer: Any) -> Any:
        return self._gather(self._layers[layer])


def compact(segments: tuple[Segment, ...]) -> tuple[Segment, ...]:
    """Joins the latest short segments once there are many, since each costs work in every layer.

    A fork joins only its own, so that it never copies what it shares with other contexts.
    """
    latest, last = segments[-_MANY:], segments[-1]
    is_alike = (s.owner is last.owner and np.array_equal(s.rows, last.rows) for s in latest)
    if len(latest) < _MANY or not all(is_alike) or max(s.index.shape[1] for s in latest) >= _LONG:
        return segments
    keys, values = (
        tuple(torch.cat(layer, dim=2) for layer in zip(*parts, strict=True))
        for parts in ([s.keys for s in latest], [s.values for s in latest])
    )
    index, position = columns(latest, "index"), columns(latest, "position")
    joined = Segment(keys, values, index, position, stored=last.stored, owner=last.owner)
    return (*segments[:-_MANY], joined)


def holding(segments: Sequence[Segment], rows: Rows) -> list[Segment]:
    """Those that store any of these rows."""
    return [s for s in segments if s.stored is None or s.has[rows].any()]


@dataclass(frozen=True, eq=False)
class Agent:
    histories: tuple[History, ...]
    """Each row's chunks. During a call the last may run ahead of `lengths`."""
    lengths: PerRow
    next_position: PerRow
    prefix_id: PerRow
    """Equal for rows, of any agents, whose tokens, positions and acting edges were all equal."""
    segments: tuple[Segment, ...] = ()
    logits: Float[Tensor, "rows vocab"] | None = None
    last: Mapping[str, Float[Tensor, "rows ..."]] = field(default_factory=dict)
    """The last token's activations by site: the first message of an `Inject` that comes later."""
    computed_under: frozenset[object] = frozenset()
    """The edges and hooks that were in force when its last token was processed."""
    states: Mapping[int, States] = field(default_factory=dict)
    """Those of the recurrent layers, after its last token."""
    replay: Replay | None = None
    edits: Mapping[str, Kept] = field(default_factory=dict)
    """By site, the activations that edges changed, if the model reads all tokens in each pass."""

    @classmethod
    def empty(cls, rows: int) -> Agent:
        zeros = np.zeros(rows, dtype=np.int64)
        return cls(((),) * rows, zeros, zeros, zeros)

    @property
    def ends(self) -> PerRow:
        return np.array([length(history) for history in self.histories])

    def with_chunks(self, chunks: Sequence[Chunk]) -> Agent:
        histories = zip(self.histories, chunks, strict=True)
        return replace(self, histories=tuple((*history, chunk) for history, chunk in histories))

    def with_tokens(self, tokens: Sequence[int | None]) -> Agent:
        """Adds a token to the last chunk of each row that has one."""
        histories = tuple(
            old if token is None else (*old[:-1], replace(old[-1], ids=(*old[-1].ids, token)))
            for old, token in zip(self.histories, tokens, strict=True)
        )
        return replace(self, histories=histories)

    def broadcast(self, rows: int) -> Agent:
        """One row as many, without copying its tensors."""

        def spread(x: Tensor) -> Tensor:
            return x.expand(rows, *x.shape[1:])

        segments = tuple(
            Segment(
                tuple(map(spread, segment.keys)),
                tuple(map(spread, segment.values)),
                segment.index.repeat(rows, axis=0),
                segment.position.repeat(rows, axis=0),
            )
            for segment in self.segments
        )
        return Agent(
            self.histories * rows,
            self.lengths.repeat(rows),
            self.next_position.repeat(rows),
            self.prefix_id.repeat(rows),
            segments,
            None if self.logits is None else spread(self.logits),
            {site: spread(x) for site, x in self.last.items()},
            self.computed_under,
            _broadcast_states(self.states, rows),
            self.replay and self.replay.broadcast(rows),
            {site: kept.broadcast(rows) for site, kept in self.edits.items()},
        )


@dataclass(frozen=True, eq=False)
class Replay:
    """What it takes to roll recurrent states back into the last input, which was a chat.

    A state cannot be cropped, so the mixers run again on the tokens that stay.
    """

    chunks: int
    """How many chunks the agent holds, with that input."""
    lengths: PerRow
    states: Mapping[int, States]
    """Both are from before that input."""
    inputs: Mapping[int, tuple[Kept, ...]]
    """What each mixer has read since."""

    def broadcast(self, rows: int) -> Replay:
        inputs = {n: tuple(k.broadcast(rows) for k in kept) for n, kept in self.inputs.items()}
        states = _broadcast_states(self.states, rows)
        return Replay(self.chunks, self.lengths.repeat(rows), states, inputs)


def _broadcast_states(states: Mapping[int, States], rows: int) -> dict[int, States]:
    return {
        layer: {name: x.expand(rows, *x.shape[1:]) for name, x in held.items()}
        for layer, held in states.items()
    }


def new_prefix_ids(rows: int) -> PerRow:
    """For rows whose past an edge has changed, so that they share no work with any others."""
    return np.fromiter(PREFIX_IDS, np.int64, rows)


def columns(segments: Sequence[Segment], name: str) -> Int[np.ndarray, "rows column"]:
    """The `index` or `position` of every column."""
    return np.concatenate([getattr(segment, name) for segment in segments], axis=1)


@dataclass(frozen=True, eq=False)
class Kept:
    """Activations of some tokens at one site."""

    rows: Int[np.ndarray, " token"]
    index: Int[np.ndarray, " token"]
    values: Float[Tensor, "token ..."]
    spliced: Int[np.ndarray, " token"]
    """In an attention pattern, how many of the keys are spliced ones."""
    origin: Origin | None = None
    """With gradients: stands for the tensor on the model's path from which they were copied."""
    cells: Int[np.ndarray, " token"] | None = None
    """Their places in its rows and columns, flattened, unless one row came to stand for many."""

    def only(self, tokens: Int[np.ndarray, " token"]) -> Kept:
        parts = self.rows[tokens], self.index[tokens], take_at(self.values, tokens)
        cells = None if self.cells is None else self.cells[tokens]
        return Kept(*parts, self.spliced[tokens], self.origin, cells)

    def broadcast(self, rows: int) -> Kept:
        return Kept(
            np.arange(rows).repeat(len(self.rows)),
            np.tile(self.index, rows),
            torch.cat([self.values] * rows),
            np.tile(self.spliced, rows),
            self.origin,
        )


def look_up(
    kept: Sequence[Kept],
    rows: Int[np.ndarray, " token"],
    index: Int[np.ndarray, " token"],
    fill: float = 0,
) -> Float[Tensor, "token ..."] | None:
    """The activations of these tokens, or None unless all were kept."""
    wanted = rows << 32 | index
    missing = np.ones(len(wanted), dtype=bool)
    places, found = [], []
    for part in reversed(kept):
        held = part.rows << 32 | part.index
        order = np.argsort(held)
        at = order[np.searchsorted(held, wanted, sorter=order).clip(max=len(held) - 1)]
        hit = missing & (held[at] == wanted)
        places.append(np.flatnonzero(hit))
        found.append(take_at(part.values, at[hit]).to_dense())
        missing &= ~hit
        if not missing.any():
            size = max(x.shape[-1] for x in found)
            joined = torch.cat([widen(x, size, fill) for x in found])
            return take_at(joined, np.argsort(np.concatenate(places)))
    return None


def widen(x: Tensor, size: int, fill: float = 0) -> Tensor:
    """Pads the last axis: patterns differ in their number of keys."""
    missing = size - x.shape[-1]
    return torch.nn.functional.pad(x, (0, missing), value=fill) if missing else x
