"""Runs `Rewrite` edges on stored keys and values."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from ..edges import Rewrite
from ..errors import BridgelensError
from .memory import LINEAGES, Agent, Segment, columns
from .state import State


class Memory(NamedTuple):
    keys: Float[Tensor, "rows key_head position d"]
    values: Float[Tensor, "rows key_head position d"]


def rewrite(state: State) -> None:
    """Runs, in graph order, each `Rewrite` that has not run and whose agents both hold a memory."""
    for number, bound in enumerate(state.edges):
        edge = bound.edge
        if isinstance(edge, Rewrite) and not bound.spent and {*bound.since} <= {*state.agents}:
            with torch.no_grad():
                rewritten = _rewritten(edge, state.agents[edge.target], state.agents[edge.source])
            state.agents[edge.target] = rewritten
            state.edges[number] = replace(bound, spent=True)


def _rewritten(edge: Any, target: Agent, source: Agent) -> Agent:
    index = columns(target.segments, "index")
    own_columns, other_columns = index >= 0, columns(source.segments, "index") >= 0
    layers = [_joined(target, layer) for layer in range(len(target.segments[0].keys))]
    for layer in edge.layers or range(len(layers)):
        whole, theirs = layers[layer], _joined(source, layer)
        for row in range(len(index)):
            own, other = _row(whole, row, own_columns), _row(theirs, row, other_columns)
            new = edge.fn(own, other, layer)
            pair = isinstance(new, tuple | list) and len(new) == 2
            if not pair or any(getattr(x, "shape", None) != own.keys.shape for x in new):
                raise BridgelensError(
                    f"The function of {edge} must return keys and values, each of shape "
                    f"{list(own.keys.shape)} like the target's own."
                )
            for stored, x in zip(whole, new, strict=True):
                stored[row : row + 1, :, own_columns[row]] = x.to(stored)
    keys, values = zip(*layers, strict=True)
    segment = Segment(keys, values, index, columns(target.segments, "position"))
    return replace(target, segments=(segment,), lineage=np.array([next(LINEAGES) for _ in index]))


def _joined(agent: Agent, layer: int) -> Memory:
    return Memory(
        torch.cat([segment.keys[layer] for segment in agent.segments], dim=2),
        torch.cat([segment.values[layer] for segment in agent.segments], dim=2),
    )


def _row(memory: Memory, row: int, real: np.ndarray) -> Memory:
    return Memory(*(x[row : row + 1, :, real[row]] for x in memory))
