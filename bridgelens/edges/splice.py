"""Attention to another agent's KV cache."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from functools import cache, cached_property, partial
from typing import Any, Literal

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from ..engine.passes.agent_batch import AgentBatch
from ..engine.passes.view import LinkedKeys, Linker
from ..engine.state.edge import EdgeState
from ..engine.state.kv_cache import Agent, History, columns, holding, length, truncate
from ..engine.state.selection import first_input_end
from ..engine.state.state import State
from ..errors import BridgelensError
from ..models.assignment import Models, alike
from ..models.loaded import Loaded
from ..models.sites import Sites
from ..specs.fields import Indices
from ..specs.frozen import as_list, whole
from ..specs.positions import Positions
from ..specs.transforms import steps
from ..utils.devices import needs_gradient, send
from .placing import Placed, as_placed, fixed_part, in_front, place_all, with_placed
from .translating import further_arguments

Weight = float | Float[Tensor, "layer head"]

_TINY = 1e-20
"""Added to a weight that takes gradients, so that one of 0 has them too."""


@dataclass(frozen=True, eq=False, repr=False)
class Splice(Linker):
    """A link: the target attends to the source's keys and values beside its own.

    One softmax covers both, with log `weight` added to the scores of what the source held when
    the link entered the context (if nothing, its first input), and log `live_weight` to what it
    writes later, seen one step behind.

    On a model with recurrent layers it acts in the attention layers. A target that holds nothing
    yet, and has the source placed before it, also starts from the source's recurrent state.

    Args:
        source: The agent whose KV cache is read.
        target: The agent that reads it.
        weight: The factor on the source's fixed KV cache, before the softmax. 0 shuts it off.
            A tensor `[layer, head]` gives one for each.
        live_weight: The factor on what the source writes later.
        place: Where the KV cache lies: at its own positions, or before or after the target's.
        offset: How many positions further it is moved.
        layers: The layers that have the link. By default, all.
        heads: The query heads that have it. By default, all.
        span: The source's tokens that can be read. By default, all.
        positions: The target's tokens that read the link. By default, all that come once the edge
            is in the context.
        transform: Maps the source's unrotated keys and values, each `[token, layer, key head, d]`,
            to the target's, as a `bl.Translator` does. Several apply in order. One that has an
            argument `index` gets each token's place in the source's KV cache, and `row` its row.

    Example:
        >>> ctx = bl.Context(model)
        >>> ctx.feed({"A": "My code word is tower.", "B": "My code word is lemon."})
        >>> linked = ctx.fork(bl.Graph(bl.Splice("B", "A", weight=4.0)))
        >>> linked.score("A", " My code word is", [" tower", " lemon"]).argmax(-1)
        tensor([1])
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
    positions: Positions = None
    transform: Callable[..., Any] | Sequence[Callable[..., Any]] | None = None

    _translation = "bl.Translator.fit(source_model, target_model, texts)"
    _is_plannable = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.source == self.target:
            raise BridgelensError(
                f"Splice joins two agents, but both are {self.source!r}. To link an agent to a "
                "copy of its KV cache, feed a second agent the same input."
            )
        if self.place not in ("overlay", "before", "after"):
            raise BridgelensError(
                f"place must be 'overlay', 'before' or 'after', not {self.place!r}."
            )
        if self._live and self.place != "overlay":
            raise BridgelensError(
                f"live_weight needs place='overlay': a KV cache placed {self.place!r} cannot grow."
            )

    @property
    def _live(self) -> bool:
        return _is_on(self.live_weight)

    def _needs_source(self, first: bool) -> bool:
        # A first input may come before its source's, as in a two-way link, unless it continues it.
        return self.place != "overlay" or not first

    def _bind(
        self, models: Models, chunks: Mapping[str, int], extended: Mapping[str, Sites]
    ) -> EdgeState:
        bound = super()._bind(models, chunks, extended)
        sites = bound.model._backend.sites
        for weight in (self.weight, self.live_weight):
            if whole(weight).shape not in ((), (sites.layers, sites.heads)):
                raise BridgelensError(
                    f"{self}: a weight must be a number, or [{sites.layers}, {sites.heads}] with "
                    "one for each layer and head."
                )
        return Placed(**vars(bound), entered=bound.since[self.target])

    def _check_source(self, bound: EdgeState) -> None:
        sites = bound.model._backend.sites
        sites.require_attention(as_list(self.layers))
        bound.source_model._backend.sites.require_attention()
        self._require_transform(bound)
        if self.transform is not None:
            sites.common_layer()
            bound.source_model._backend.sites.common_layer()
        by_head = self.heads or whole(self.weight).ndim or whole(self.live_weight).ndim
        if by_head and len({sites.by_layer[layer].heads for layer in sites.attending}) > 1:
            raise BridgelensError(
                "this model's layers differ in their heads. Link all heads alike."
            )
        for step in steps(self.transform):
            further_arguments(step)

    def _fitted_to(self, bound: EdgeState) -> list[tuple[Loaded, str]]:
        found = super()._fitted_to(bound)
        if fitted := [step for step in steps(self.transform) if hasattr(step, "trained_for")]:
            if not (hasattr(fitted[0], "_reads_alike") and alike(bound.source_model, bound.model)):
                found.append((bound.source_model, fitted[0].trained_for[0]))
            found.append((bound.model, fitted[-1].trained_for[1]))
        return found

    def _catch_up(self, bound: Any, source: Agent) -> EdgeState:
        """A transform may have been trained since the last call."""
        if self.place == "before" and len(source.histories[0]) <= max(bound.since[self.source], 1):
            bound = replace(bound, states=source.states)
        return bound if self.transform is None else replace(bound, moved={})

    @property
    def _resume_key(self) -> Hashable:
        return Splice, self.source, self.target, self.place

    def _resume(self, fresh: Any, earlier: list[Any]) -> EdgeState:
        """A link keeps its KV cache and place while its weights, layers, heads and so on change."""
        if not earlier:
            return fresh
        same, first = next((old for old in earlier if old.edge == self), fresh), earlier[0]
        kept = {"since": first.since, "shift": first.shift, "states": first.states}
        return replace(fresh, identity=same.identity, entered=same.entered, **kept)

    @property
    def _has_marks(self) -> bool:
        return self.positions is not None

    def _positions(self, of_source: bool) -> Positions:
        return self.span if of_source else self.positions

    def _scope(self, bound: Any, history: History, of_source: bool) -> dict[str, Any]:
        if not of_source:
            end = first_input_end(history, bound.entered)
            return {"history": history, "since": bound.entered, "end": end, "spans_in": ("fed",)}
        held = fixed_part(bound, history)
        return {"history": history if self._live else held, "end": length(held)}

    def _fixed_length(self, bound: EdgeState, history: History) -> int | None:
        return None if self._live else length(fixed_part(bound, history))

    _place = staticmethod(place_all)
    _in_front = staticmethod(in_front)
    _with_placed = staticmethod(with_placed)

    @property
    def _is_shut(self) -> bool:
        return not (_is_on(self.weight) or self._live)

    def _linked_keys(self, bound: Any, state: State, batch: AgentBatch) -> LinkedKeys | None:
        if self._is_shut or not state.ready(self.source):
            return None
        source = state.agents[self.source]
        histories = [source.histories[row] for row in batch.rows]
        held = np.array([[length(fixed_part(bound, history))] for history in histories])
        segments = [
            as_placed(state, bound, segment).of_rows(batch.rows)
            for segment in holding(source.segments, batch.rows)
            if self._live or (((at := segment.index[batch.rows]) >= 0) & (at < held)).any()
        ]
        index = columns(segments, "index")
        if self.offset or self.place != "overlay":
            placed = np.where(index >= 0, columns(segments, "position"), 0)
            self._require_room(np.concatenate([placed, batch.position], axis=1), batch.model._limit)
        clock = state.starts[self.source][batch.rows, None] + batch.step
        horizon = clock if self._live else np.broadcast_to(held, clock.shape)
        listed = (index[:, None] >= 0) & (index[:, None] < horizon[..., None])
        bias = np.where(index < held, _log(self.weight), _log(self.live_weight)).astype(np.float32)
        bias = np.where(listed, bias[:, None], -np.inf)
        for row, history in enumerate(histories if self.span is not None else ()):
            # A live source may have run ahead, and a match counts only once it is complete.
            for seen in np.unique(horizon[row]).tolist():
                known = truncate(history, seen)
                chosen = bound.select(known, int(batch.rows[row]), of_source=True)
                bias[row][np.ix_(horizon[row] == seen, ~np.isin(index[row], chosen))] = -np.inf
        if self._has_marks:
            bias[batch.marks[bound] < 0] = -np.inf
        if all(isinstance(weight, float) for weight in (self.weight, self.live_weight)):
            return LinkedKeys(self, segments, listed, bias)
        is_fixed, occasion = cache(partial(send, (index < held)[:, None, None])), batch.occasion

        def log_weights(layer: int, device: torch.device) -> Float[Tensor, "rows head 1 key"]:
            logs = self._on(device, occasion)._log_weights
            fixed, live = (x[layer, :, None, None] if whole(x).ndim else x for x in logs)
            return torch.where(is_fixed(device), fixed, live)

        return LinkedKeys(self, segments, listed, bias, log_weights)

    @cached_property
    def _log_weights(self) -> list[Any]:
        """Of the weights that are tensors, and 0 for any other."""
        weights = self.weight, self.live_weight
        if any(isinstance(weight, Tensor) and (weight < 0).any() for weight in weights):
            raise BridgelensError(f"{self} has a weight below 0. Train its logarithm instead.")
        return [
            (w + _TINY if needs_gradient(w) else w).log() if isinstance(w, Tensor) else 0.0
            for w in weights
        ]

    def _require_room(self, positions: Int[np.ndarray, "rows token"], limit: int) -> None:
        extent = (positions.max(axis=1) - positions.min(axis=1, initial=0)).max() + 1
        if extent > limit:
            raise BridgelensError(
                f"{self} spreads the two KV caches over {extent} positions, past the model's "
                f"context of {limit}. Use a smaller offset, or less text."
            )


def _is_on(weight: Weight) -> bool:
    if isinstance(weight, float):
        return weight > 0
    return not isinstance(weight, Tensor) or weight.requires_grad or bool(weight.any())


def _log(weight: Weight) -> float:
    """A tensor's weights are added layer by layer."""
    return (math.log(weight) if weight else -math.inf) if isinstance(weight, float) else 0
