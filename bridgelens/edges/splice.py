"""Attention to another agent's memory."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from typing import Any, Literal

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from ..engine.passes.lane import Lane
from ..engine.passes.view import Link, Reach
from ..engine.state.edge import Bound
from ..engine.state.memory import (
    Agent,
    History,
    columns,
    holding,
    length,
    truncated,
)
from ..engine.state.state import State
from ..errors import BridgelensError
from ..fields import Indices
from ..models.assignment import Models, alike
from ..positions import Positions
from ..transforms import steps
from .placing import Placed, as_placed, fixed, in_front, place_all
from .translating import further_arguments

Weight = float | Float[Tensor, "layer head"]

_TINY = 1e-20
"""Added to a weight that takes gradients, so that one of 0 has them too."""


@dataclass(frozen=True, eq=False, repr=False)
class Splice(Link):
    """The memory link: the target attends to the source's keys and values beside its own.

    One softmax covers both, with log `weight` added to the scores of what the source held when
    the link entered the context (if nothing, its first input), and log `live_weight` to what it
    writes later, seen one tick behind.

    Args:
        source: The agent whose memory is read.
        target: The agent that reads it.
        weight: The factor on the source's fixed memory, before the softmax. 0 shuts it off.
            A tensor `[layer, head]` gives one for each.
        live_weight: The factor on what the source writes later.
        place: Where the memory lies: at its own positions, or before or after the target's.
        offset: How many positions further it is moved.
        layers: The layers that have the link. By default, all.
        heads: The query heads that have it. By default, all.
        span: The source's tokens that can be read. By default, all.
        transform: Maps the source's unrotated keys and values, each `[token, layer, key head, d]`,
            to the target's, as a `bl.Translator` does. Several apply in order. One that has an
            argument `index` gets each token's place in the source's memory, and `row` its row.
    """

    source: str
    target: str
    _: KW_ONLY
    weight: Weight = 1.0
    live_weight: Weight = 0.0
    place: Literal["overlay", "before", "after"] = "overlay"
    offset: int = 0
    layers: Indices = None
    heads: Indices = None
    span: Positions = None
    transform: Callable[..., Any] | Sequence[Callable[..., Any]] | None = None

    _translation = "bl.Translator.fit(source_model, target_model, texts)"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.source == self.target:
            raise BridgelensError(
                f"Splice joins two agents, but both are {self.source!r}. To link an agent to a "
                "copy of its memory, feed a second agent the same input."
            )
        if self.place not in ("overlay", "before", "after"):
            raise BridgelensError(
                f"place must be 'overlay', 'before' or 'after', not {self.place!r}."
            )
        if self._live and self.place != "overlay":
            raise BridgelensError(
                f"live_weight needs place='overlay': a memory placed {self.place!r} cannot grow."
            )

    @property
    def _live(self) -> bool:
        return _is_on(self.live_weight)

    def _needs_source(self, first: bool) -> bool:
        # A first input may come before its source's, as in a two-way link, unless it continues it.
        return self.place != "overlay" or not first

    def _bind(self, models: Models, pieces: Mapping[str, int]) -> Bound:
        bound = super()._bind(models, pieces)
        sites = bound.model._driver.sites
        for weight in (self.weight, self.live_weight):
            if getattr(weight, "shape", ()) not in ((), (sites.layers, sites.heads)):
                raise BridgelensError(
                    f"{self}: a weight must be a number, or [{sites.layers}, {sites.heads}] with "
                    "one for each layer and head."
                )
        return Placed(**vars(bound))

    def _check_source(self, bound: Bound) -> None:
        self._require_transform(bound)
        for step in steps(self.transform):
            further_arguments(step)
        if fitted := [step for step in steps(self.transform) if hasattr(step, "_models")]:
            if not (hasattr(fitted[0], "_reads_alike") and alike(bound.source_model, bound.model)):
                bound.source_model._require_identity(fitted[0]._models[0])
            bound.model._require_identity(fitted[-1]._models[1])

    def _catch_up(self, bound: Any, source: Agent) -> Bound:
        """A transform may have been trained since the last call."""
        return bound if self.transform is None else replace(bound, moved={})

    def _resume(self, fresh: Any, earlier: list[Bound]) -> Bound:
        """A link keeps its memory and place while its weights, layers, heads and so on change."""
        for old in earlier:
            if isinstance(old, Placed) and _ends(old.edge) == _ends(self):
                return replace(fresh, since=old.since, shift=old.shift)
        return fresh

    def _positions(self, of_source: bool) -> Positions:
        return self.span if of_source else None

    def _scope(self, bound: Bound, history: History, of_source: bool) -> dict[str, Any]:
        if not of_source:
            return super()._scope(bound, history, of_source)
        held = fixed(bound, history)
        return {"history": history if self._live else held, "end": length(held)}

    def _settled(self, bound: Bound, history: History) -> int | None:
        return None if self._live else length(fixed(bound, history))

    _place = staticmethod(place_all)
    _in_front = staticmethod(in_front)

    def _reach(self, bound: Any, state: State, lane: Lane) -> Reach | None:
        if not (state.ready(self.source) and (_is_on(self.weight) or self._live)):
            return None
        source = state.agents[self.source]
        histories = [source.histories[row] for row in lane.rows]
        held = np.array([[length(fixed(bound, history))] for history in histories])
        segments = [
            as_placed(state, bound, segment).of_rows(lane.rows)
            for segment in holding(source.segments, lane.rows)
            if self._live or (((at := segment.index[lane.rows]) >= 0) & (at < held)).any()
        ]
        index = columns(segments, "index")
        if self.offset or self.place != "overlay":
            placed = np.where(index >= 0, columns(segments, "position"), 0)
            self._require_room(np.concatenate([placed, lane.position], axis=1), lane.model._limit)
        clock = state.starts[self.source][lane.rows, None] + lane.tick
        horizon = clock if self._live else np.broadcast_to(held, clock.shape)
        listed = (index[:, None] >= 0) & (index[:, None] < horizon[..., None])
        bias = np.where(index < held, _log(self.weight), _log(self.live_weight)).astype(np.float32)
        bias = np.where(listed, bias[:, None], -np.inf)
        for row, history in enumerate(histories if self.span is not None else ()):
            # A live source may have run ahead, and a match counts only once it is complete.
            for seen in np.unique(horizon[row]).tolist():
                known = truncated(history, seen)
                chosen = bound.select(known, int(lane.rows[row]), of_source=True)
                bias[row][np.ix_(horizon[row] == seen, ~np.isin(index[row], chosen))] = -np.inf
        if not any(isinstance(weight, Tensor) for weight in (self.weight, self.live_weight)):
            return Reach(self, segments, listed, bias)
        return Reach(self, segments, listed, bias, partial(self._log_weights, index < held))

    def _log_weights(
        self, is_fixed: Bool[np.ndarray, "rows key"], layer: int
    ) -> Float[Tensor, "rows head 1 key"]:
        logs = []
        for weight in (self.weight, self.live_weight):
            of_layer = torch.as_tensor(weight if isinstance(weight, Tensor) else 1.0).cpu()
            of_layer = of_layer[layer] if of_layer.ndim else of_layer
            if of_layer.requires_grad and (of_layer < 0).any():
                raise BridgelensError(f"{self} has a weight below 0. Train its logarithm instead.")
            logs.append((of_layer + _TINY * of_layer.requires_grad).log().view(-1, 1, 1))
        return torch.where(torch.from_numpy(is_fixed)[:, None, None], logs[0], logs[1])

    def _require_room(self, positions: Int[np.ndarray, "rows token"], limit: int) -> None:
        extent = (positions.max(axis=1) - positions.min(axis=1, initial=0)).max() + 1
        if extent > limit:
            raise BridgelensError(
                f"{self} spreads the two memories over {extent} positions, past the model's "
                f"context of {limit}. Use a smaller offset, or less text."
            )


def _ends(edge: Splice) -> tuple[str, str, str]:
    return edge.source, edge.target, edge.place


def _is_on(weight: Weight) -> bool:
    return weight.requires_grad or bool(weight.any()) if isinstance(weight, Tensor) else weight > 0


def _log(weight: Weight) -> float:
    """A tensor's weights are added layer by layer."""
    return 0 if isinstance(weight, Tensor) else math.log(weight) if weight else -math.inf
