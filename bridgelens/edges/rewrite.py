"""Replacing stored keys and values."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from ..engine.state.edge import EdgeState, Rewriter
from ..engine.state.kv_cache import Agent, Segment, columns, new_prefix_ids
from ..errors import BridgelensError
from ..models.loaded import Loaded
from ..specs.fields import Indices
from ..specs.frozen import as_list
from ..specs.transforms import move_fitted


class Memory(NamedTuple):
    keys: Float[Tensor, "rows key_head position d"]
    values: Float[Tensor, "rows key_head position d"]


@dataclass(frozen=True, eq=False, repr=False)
class Rewrite(Rewriter):
    """Once both agents hold a KV cache, replaces the target's with `fn(own, other, layer)`.

    `fn` is called a row at a time, so it never sees padding. `own`, `other` and its result are
    pairs of keys and values, each `[1, key head, position, head width]`. Between models of
    different depths, layers are paired from the last backward.

    Args:
        source: The agent whose KV cache `fn` gets as `other`.
        target: The agent whose KV cache is replaced.
        fn: Gives a layer's new keys and values.
        layers: The layers to replace. By default, all that are paired.

    Example:
        >>> ctx = bl.Context(model)
        >>> ctx.feed({"A": "My code word is tower.", "B": "My code word is lemon."})
        >>> swapped = ctx.fork(bl.Graph(bl.Rewrite("B", "A", lambda own, other, layer: other)))
        >>> swapped.score("A", " My code word is", [" tower", " lemon"]).argmax(-1)
        tensor([1])
    """

    source: str
    target: str
    fn: Callable[..., tuple[Tensor, Tensor]]
    _: KW_ONLY
    layers: Indices = None

    def _fitted_to(self, bound: EdgeState) -> list[tuple[Loaded, str]]:
        fitted = zip(
            (bound.source_model, bound.model), getattr(self.fn, "trained_for", ()), strict=False
        )
        return [*super()._fitted_to(bound), *fitted]

    def _check_source(self, bound: EdgeState) -> None:
        """Any source will do, since `fn` is a transform."""
        sites = bound.model._backend.sites
        sites.require_attention(as_list(self.layers))
        bound.source_model._backend.sites.require_attention()
        if shared := [n for n in as_list(self.layers) or () if n not in sites.storing]:
            owner = sites.by_layer[shared[0]].keys_from
            raise BridgelensError(
                f"layer {shared[0]} reads the keys of layer {owner}. Name that one."
            )
        if self.layers and self.layers[0] < (first := _first_paired(bound)):  # type: ignore[index]
            raise BridgelensError(
                f"layers are paired from the last backward, and the source has none for those "
                f"below {first}. Leave them out."
            )

    def _rewrite(self, bound: EdgeState, target: Agent, source: Agent) -> Agent:
        index = columns(target.segments, "index")
        own_columns, other_columns = index >= 0, columns(source.segments, "index") >= 0
        layers = [_layer_memory(target, layer) for layer in range(len(target.segments[0].keys))]
        first = _first_paired(bound)
        move_fitted(self.fn, bound.model.device)
        for layer in as_list(self.layers) or [
            n for n in bound.model._backend.sites.storing if n >= first
        ]:
            whole = layers[layer]
            theirs = Memory(*(x.to(whole.keys) for x in _layer_memory(source, layer - first)))
            for row in range(len(index)):
                own, other = _row(whole, row, own_columns), _row(theirs, row, other_columns)
                new = self.fn(own, other, layer)
                pair = isinstance(new, tuple | list) and len(new) == 2
                if not pair or [getattr(x, "shape", None) for x in new] != [x.shape for x in own]:
                    raise BridgelensError(
                        f"The function of {self} must return keys and values like the target's, "
                        f"of shapes {list(own.keys.shape)} and {list(own.values.shape)}."
                    )
                for stored, x in zip(whole, new, strict=True):
                    stored[row : row + 1, :, own_columns[row]] = x.to(stored)
        keys, values = zip(*layers, strict=True)
        segment = Segment(keys, values, index, columns(target.segments, "position"))
        return replace(target, segments=(segment,), prefix_id=new_prefix_ids(len(index)))


def _first_paired(bound: EdgeState) -> int:
    """The target's layer that goes with the source's layer 0."""
    return bound.model.n_layers - bound.source_model.n_layers


def _layer_memory(agent: Agent, layer: int) -> Memory:
    whole = [segment.of_rows(np.arange(len(agent.lengths))) for segment in agent.segments]
    return Memory(
        torch.cat([segment.keys[layer] for segment in whole], dim=2),
        torch.cat([segment.values[layer] for segment in whole], dim=2),
    )


def _row(memory: Memory, row: int, real: np.ndarray) -> Memory:
    return Memory(*(x[row : row + 1, :, real[row]] for x in memory))
