"""What a lane's tokens attend to: spliced memories first, then their own, then each other."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor
from torch.nn.functional import pad

from ...utils.devices import sent
from ..state.edge import Bound, Edge
from ..state.memory import History, Segment, columns, holding
from ..state.state import State
from .kernel import Plan, Reading
from .lane import Cells, Lane, Marker

Visible = Bool[np.ndarray, "rows query key"]

_TAIL, _SHORT = 128, 32
"""Short inputs are joined into longer segments: few blocks to score, and little to copy."""


class Link(Edge):
    """The role of letting an agent attend to another's memory, at some `layers` and `heads`."""

    _role = "link"

    def _reach(self, bound: Bound, state: State, lane: Lane) -> Reach | None:
        """What a lane's tokens can read through it, if anything."""
        raise NotImplementedError

    @staticmethod
    def _place(state: State, target: str) -> None:
        """Gives positions to the memories that links of this kind bring, before a pass."""

    @staticmethod
    def _in_front(state: State, target: str) -> Iterator[Sequence[History]]:
        """The memories that an empty target would continue, the nearest first."""
        return iter(())

    @staticmethod
    def _with_placed(state: State, target: str) -> Sequence[History]:
        """Each row's history, with any tokens that links of this kind put into its text."""
        return state.agents[target].histories


class Hider(Marker):
    """The role of keeping an agent's own keys from its tokens, at some `layers` and `heads`."""

    _role = "edit"

    def _hidden(self, bound: Bound, lane: Lane, index: Int[np.ndarray, "rows key"]) -> Visible:
        """`index` says which of the agent's tokens each key is: the held ones, then the new."""
        raise NotImplementedError


@dataclass(frozen=True, eq=False)
class Reach:
    """What one link adds to a lane's attention."""

    edge: Any
    segments: Sequence[Segment]
    listed: Visible
    """The keys that a pattern lists: all that the link could read, inside its span or not."""
    bias: Float[np.ndarray, "rows query key"]
    by_layer: Callable[[int, torch.device], Float[Tensor, "rows head 1 key"]] | None = None
    """More bias, where weights are tensors."""


class View:
    """Of one band of a lane."""

    reading: Reading
    """What the current layer reads."""

    def __init__(self, state: State, lane: Lane) -> None:
        self._state, self.lane = state, lane
        reaches = (b.edge._reach(b, state, lane) for b in state.acting(Link, lane.name))
        self.links: list[Reach] = list(filter(None, reaches))
        self._masks = state.acting(Hider, lane.name)
        held = holding(lane.agent.segments, lane.rows)
        self._memory = self._held = [segment.of_rows(lane.rows) for segment in held]
        self._new = Segment((), (), lane.index, lane.position, growing=lane.shape[1] <= _SHORT)
        self.tail: Segment | None = None
        """The agent's segment that the new tokens join."""
        has_room = held and held[-1].growing and held[-1].index.shape[1] < _TAIL
        if self._new.growing and has_room and np.array_equal(held[-1].rows, lane.rows):
            self._held, self.tail = self._memory[:-1], held[-1]
        self._keys: list[Tensor] = []
        self._values: list[Tensor] = []
        self._biases: dict[object, tuple[Tensor, dict[bool, Plan], list[Tensor]]] = {}

    def read(
        self,
        layer: int,
        keys: Float[Tensor, "rows key_head column d"],
        values: Float[Tensor, "rows key_head column d"],
        window: int | None,
        store: bool = True,
    ) -> Reading:
        """Takes a layer's new keys and values, and returns all that the layer attends to."""
        if self.tail:
            keys = torch.cat([self.tail.keys[layer], keys], dim=2)
            values = torch.cat([self.tail.values[layer], values], dim=2)
        if store:
            keys, values = keys.contiguous(), values.contiguous()
            self._keys.append(keys)
            self._values.append(values)
        links = self._links_at(layer)
        masks = tuple(bound for bound in self._masks if _covers(bound.edge, layer))
        case = (links, masks, window, keys.device)
        if case not in self._biases:
            self._biases[case] = sent(self._bias(links, masks, window), keys.device), {}, []
        bias, plans, folded = self._biases[case]
        start = 0
        for link in links:
            stop = start + link.listed.shape[-1]
            if link.by_layer:
                more = link.by_layer(layer, bias.device)
                bias, plans, folded = bias + pad(more, (start, bias.shape[-1] - stop)), {}, []
            start = stop
        segments = [*(segment for link in links for segment in link.segments), *self._held]
        self.reading = Reading(
            [*(segment.keys[layer].to(keys.device) for segment in segments), keys],
            [*(segment.values[layer].to(keys.device) for segment in segments), values],
            bias,
            start,
            plans,
            folded,
        )
        return self.reading

    @property
    def stored_bytes(self) -> int:
        """The size of the new keys and values, without the tail that they joined."""
        new = self.lane.shape[1]
        return sum(x.nbytes // x.shape[2] * new for x in (*self._keys, *self._values))

    def segment(self) -> Segment:
        """What the pass has stored, in place of any `tail`."""
        parts = [self._memory[-1], self._new] if self.tail else [self._new]
        new = replace(
            self._new,
            keys=tuple(self._keys),
            values=tuple(self._values),
            index=columns(parts, "index"),
            position=columns(parts, "position"),
            owner=self._state.owner,
        )
        return new.among(self.lane.rows, self._state.rows)

    def listed(self, layer: int, cells: Cells | tuple[()] = ()) -> Bool[np.ndarray, "... key"]:
        """Which keys belong in the pattern of each of these tokens, or of all."""
        blocks = [*(link.listed for link in self._links_at(layer)), self._own]
        return np.concatenate([block[cells] for block in blocks], axis=-1)

    def _links_at(self, layer: int) -> tuple[Reach, ...]:
        return tuple(link for link in self.links if _covers(link.edge, layer))

    @cached_property
    def _own(self) -> Visible:
        lane = self.lane
        held = [np.repeat(s.index[:, None] >= 0, lane.shape[1], axis=1) for s in self._memory]
        return np.concatenate([*held, lane.ancestry()], axis=-1)

    def _bias(
        self, links: Sequence[Reach], masks: Sequence[Bound], window: int | None
    ) -> Float[np.ndarray, "rows heads_or_1 query key"]:
        lane = self.lane
        by_head = any(link.edge.heads for link in links) or any(mask.edge.heads for mask in masks)
        heads = np.arange(lane.model.n_heads if by_head else 1)

        def chosen(edge: Any) -> Bool[np.ndarray, "head 1 1"]:
            return np.isin(heads, edge.heads or heads)[:, None, None]

        own = np.repeat(self._own[:, None], len(heads), axis=1)
        for bound in masks:
            index = columns([*self._memory, self._new], "index")
            own &= ~(bound.edge._hidden(bound, lane, index)[:, None] & chosen(bound.edge))
        blocks = [np.where(chosen(link.edge), link.bias[:, None], -np.inf) for link in links]
        bias = np.concatenate([*blocks, np.where(own, np.float32(0), -np.inf)], axis=-1)
        if window:
            spliced = [segment for link in links for segment in link.segments]
            position = columns([*spliced, *self._memory, self._new], "position")
            distance = lane.position[:, None, :, None] - position[:, None, None]
            bias = np.where(distance < window, bias, -np.inf)
        return bias


def _covers(edge: Any, layer: int) -> bool:
    return edge.layers is None or layer in edge.layers
