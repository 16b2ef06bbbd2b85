"""A model's unrotated keys and values on some texts, which is what transforms are fitted to."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from ..edges.translating import Entries, unrotate
from ..engine.calls import feeding
from ..engine.state.state import State
from ..model import Model
from ..models.restoring import restoring

FlatEntries = Float[Tensor, "token layer entry"]
"""Each token's keys and values in a layer, side by side."""

_BATCH = 1024
"""Tokens that a model reads at once."""


def batches(sizes: Sequence[int]) -> Iterator[list[int]]:
    """Rows of like length."""
    batch: list[int] = []
    for row in sorted(range(len(sizes)), key=sizes.__getitem__):
        if batch and (len(batch) + 1) * sizes[row] > _BATCH:
            yield batch
            batch = []
        batch.append(row)
    yield batch


@restoring
def memories_of(model: Model, rows: list[list[int]]) -> list[FlatEntries]:
    state = State.on(model)
    state.spread([len(rows)], "The texts")
    model._attach()
    feeding.feed(state, {"A": rows}, None, ())
    segments = state.agents["A"].segments
    tokens = torch.cat([side_by_side(*unrotate(model, segment)) for segment in segments])
    owners = np.concatenate([np.nonzero(segment.index >= 0)[0] for segment in segments])
    return list(tokens[np.argsort(owners, stable=True)].split([*map(len, rows)]))


def side_by_side(keys: Entries, values: Entries) -> FlatEntries:
    return torch.cat([keys.flatten(2), values.flatten(2)], dim=2)
