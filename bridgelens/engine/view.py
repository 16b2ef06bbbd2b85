"""What a lane's tokens attend to: spliced memories first, then their own, then each other."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from ..devices import sent
from ..edges import Mask, Splice
from ..errors import BridgelensError
from .binding import Bound
from .kernel import Plan, Reading
from .lane import Cells, Lane
from .memory import Segment, columns, truncated
from .placing import as_placed
from .state import State

Visible = Bool[np.ndarray, "rows query key"]

_TAIL = 128
"""Decoded tokens are joined into segments this long: few blocks to score, and little to copy."""


@dataclass(frozen=True, eq=False)
class _Link:
    edge: Splice
    segments: Sequence[Segment]
    listed: Visible
    """The keys that a pattern lists: all that the link could read, inside its span or not."""
    bias: Float[np.ndarray, "rows query key"]


class View:
    reading: Reading
    """What the current layer reads."""

    def __init__(self, state: State, lane: Lane) -> None:
        self._state, self._lane = state, lane
        self.links = [
            self._link(bound)
            for bound in state.edges
            if isinstance(bound.edge, Splice)
            and bound.target == lane.name
            and state.ready(bound.source)
            and (bound.edge.weight or bound.edge.live_weight)
        ]
        self._masks = [bound for bound in lane.editors if isinstance(bound.edge, Mask)]
        self._held = held = lane.agent.segments
        self._new = Segment((), (), lane.index, lane.position, growing=lane.shape[1] == 1)
        self._tail: Segment | None = None
        if self._new.growing and held and held[-1].growing and held[-1].index.shape[1] < _TAIL:
            self._held, self._tail = held[:-1], held[-1]
        self._keys: list[Tensor] = []
        self._values: list[Tensor] = []
        self._biases: dict[object, tuple[Tensor, dict[bool, Plan]]] = {}

    def read(
        self,
        layer: int,
        keys: Float[Tensor, "rows key_head column d"],
        values: Float[Tensor, "rows key_head column d"],
        window: int | None,
        store: bool = True,
    ) -> Reading:
        """Takes a layer's new keys and values, and returns all that the layer attends to."""
        if self._tail:
            keys = torch.cat([self._tail.keys[layer], keys], dim=2)
            values = torch.cat([self._tail.values[layer], values], dim=2)
        if store:
            keys, values = keys.contiguous(), values.contiguous()
            self._keys.append(keys)
            self._values.append(values)
        links = self._links_at(layer)
        masks = tuple(bound for bound in self._masks if _covers(bound.edge, layer))
        case = (links, masks, window, keys.device)
        if case not in self._biases:
            self._biases[case] = sent(self._bias(links, masks, window), keys.device), {}
        bias, plans = self._biases[case]
        segments = [*(segment for link in links for segment in link.segments), *self._held]
        self.reading = Reading(
            [*(segment.keys[layer] for segment in segments), keys],
            [*(segment.values[layer] for segment in segments), values],
            bias,
            sum(link.listed.shape[-1] for link in links),
            plans,
        )
        return self.reading

    @property
    def stored_bytes(self) -> int:
        """The size of the new keys and values, without the tail that they joined."""
        new = self._lane.shape[1]
        return sum(x.nbytes // x.shape[2] * new for x in (*self._keys, *self._values))

    def segments(self) -> tuple[Segment, ...]:
        """The agent's memory after the pass."""
        parts = [self._tail, self._new] if self._tail else [self._new]
        new = replace(
            self._new,
            keys=tuple(self._keys),
            values=tuple(self._values),
            index=columns(parts, "index"),
            position=columns(parts, "position"),
        )
        return (*self._held, new)

    def listed(self, layer: int, cells: Cells | tuple[()] = ()) -> Bool[np.ndarray, "... key"]:
        """Which keys belong in the pattern of each of these tokens, or of all."""
        blocks = [*(link.listed for link in self._links_at(layer)), self._own]
        return np.concatenate([block[cells] for block in blocks], axis=-1)

    def _links_at(self, layer: int) -> tuple[_Link, ...]:
        return tuple(link for link in self.links if _covers(link.edge, layer))

    @cached_property
    def _own(self) -> Visible:
        lane = self._lane
        held = [
            np.repeat(s.index[:, None] >= 0, lane.shape[1], axis=1) for s in lane.agent.segments
        ]
        return np.concatenate([*held, lane.ancestry()], axis=-1)

    def _link(self, bound: Bound) -> _Link:
        state, edge = self._state, bound.edge
        source = state.agents[edge.source]
        held = np.array([[bound.held(history)] for history in source.histories])
        segments = [
            as_placed(state, bound, segment)
            for segment in source.segments
            if edge.live_weight or ((segment.index >= 0) & (segment.index < held)).any()
        ]
        index = columns(segments, "index")
        if edge.offset or edge.place != "overlay":
            self._require_room(edge, np.where(index >= 0, columns(segments, "position"), 0))
        clock = state.starts[edge.source][:, None] + self._lane.tick
        horizon = clock if edge.live_weight else np.broadcast_to(held, clock.shape)
        listed = (index[:, None] >= 0) & (index[:, None] < horizon[..., None])
        bias = np.where(index < held, _log(edge.weight), _log(edge.live_weight)).astype(np.float32)
        bias = np.where(listed, bias[:, None], -np.inf)
        for row, history in enumerate(source.histories if edge.span is not None else ()):
            # A live source may have run ahead, and a match counts only once it is complete.
            for seen in np.unique(horizon[row]).tolist():
                chosen = bound.select(state.model, truncated(history, seen), row, of_source=True)
                bias[row][np.ix_(horizon[row] == seen, ~np.isin(index[row], chosen))] = -np.inf
        return _Link(edge, segments, listed, bias)

    def _require_room(self, edge: Splice, placed: Int[np.ndarray, "rows key"]) -> None:
        both = np.concatenate([placed, self._lane.position], axis=1)
        extent = (both.max(axis=1) - both.min(axis=1, initial=0)).max() + 1
        if extent > (limit := self._state.model._limit):
            raise BridgelensError(
                f"{edge} spreads the two memories over {extent} positions, past the model's "
                f"context of {limit}. Use a smaller offset, or less text."
            )

    def _bias(
        self, links: Sequence[_Link], masks: Sequence[Bound], window: int | None
    ) -> Float[np.ndarray, "rows heads_or_1 query key"]:
        lane = self._lane
        by_head = any(part.edge.heads for part in (*links, *masks))  # type: ignore[attr-defined]
        heads = np.arange(self._state.model.n_heads if by_head else 1)

        def chosen(edge: Splice | Mask) -> Bool[np.ndarray, "head 1 1"]:
            return np.isin(heads, edge.heads or heads)[:, None, None]

        own = np.repeat(self._own[:, None], len(heads), axis=1)
        for bound in masks:
            own &= ~(self._hidden(bound)[:, None] & chosen(bound.edge))
        blocks = [np.where(chosen(link.edge), link.bias[:, None], -np.inf) for link in links]
        bias = np.concatenate([*blocks, np.where(own, np.float32(0), -np.inf)], axis=-1)
        if window:
            spliced = [segment for link in links for segment in link.segments]
            position = columns([*spliced, *lane.agent.segments, self._new], "position")
            distance = lane.position[:, None, :, None] - position[:, None, None]
            bias = np.where(distance < window, bias, -np.inf)
        return bias

    def _hidden(self, bound: Bound) -> Visible:
        """A selected key is hidden from a query once an unselected token has followed it."""
        lane = self._lane
        index = columns([*lane.agent.segments, self._new], "index")
        marks: Int[np.ndarray, "rows key"] = np.zeros_like(index)
        held = index.shape[1] - lane.shape[1]
        for row, by_edge in lane.row_marks.items():
            marks[row, :held] = by_edge[bound][index[row, :held]]
        marks[:, held:] = lane.marks[bound]
        passed = lane.marks[bound][:, :, None] // 2 > marks[:, None] // 2
        return passed & (marks[:, None] % 2 == 1)


def _covers(edge: Splice | Mask, layer: int) -> bool:
    return edge.layers is None or layer in edge.layers  # type: ignore[operator]


def _log(weight: float) -> float:
    return math.log(weight) if weight else -math.inf
