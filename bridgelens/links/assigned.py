"""Readouts that tell from a token's keys whether it is an assigned value, and whose."""

from __future__ import annotations

import re
from collections.abc import Sequence

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from ..edges.translating import Entries
from ..errors import BridgelensError
from ..model import Model
from .entries import batches, memories_of

_MOST_TOKENS = 2048  # On each side of a readout.


def fit_readouts(
    model: Model,
    rows: list[list[int]],
    own: Sequence[Sequence[str]],
    others: Sequence[Sequence[str]],
) -> tuple[Float[Tensor, "2 layer head d"], Float[Tensor, " 2"], Float[Tensor, "layer head d"]]:
    """The two readouts, their biases, and the standard deviation of the KV caches' values."""
    is_own, is_other = (_value_tokens(model, rows, values) for values in (own, others))
    if (is_own & is_other).any():
        raise BridgelensError("A text gives one value to its owner and to another. Change one.")
    keys, scale = _entries(model, rows)
    is_value = is_own | is_other
    readouts = _readout(keys, is_value, ~is_value), _readout(keys, is_own, is_other)
    readout, bias = (torch.stack(parts) for parts in zip(*readouts, strict=True))
    return readout, bias, scale


def _value_tokens(
    model: Model, rows: Sequence[list[int]], values: Sequence[Sequence[str]]
) -> Bool[Tensor, " token"]:
    """Which tokens spell one of their row's values as whole words. No row's first is counted."""
    if len(values) != len(rows) or any(isinstance(some, str) for some in values):
        raise BridgelensError(f"A mark takes a list of values for each of its {len(rows)} texts.")
    found = []
    for number, (ids, some) in enumerate(zip(rows, values, strict=True)):
        spelling, spells = model.text.spell(ids), torch.zeros(len(ids), dtype=torch.bool)
        for value in some:
            if not (matches := [*re.finditer(rf"(?<!\w){re.escape(value)}(?!\w)", spelling.text)]):
                raise BridgelensError(f"Text {number} does not hold the value {value!r}.")
            spells[[token for match in matches for token in spelling.tokens(*match.span())]] = True
        found.append(spells[1:])
    return torch.cat(found)


def _entries(model: Model, rows: list[list[int]]) -> tuple[Entries, Float[Tensor, "layer head d"]]:
    """The keys of all tokens but the sinks, and the standard deviation of their values."""
    keys, moments, heads = {}, [], model._backend.sites.common_layer().key_heads
    for some in batches([*map(len, rows)]):
        for row, memory in zip(some, memories_of(model, [rows[n] for n in some]), strict=True):
            found, values = memory[1:].unflatten(-1, (2, heads, -1)).unbind(2)
            keys[row] = found.clone()
            moments.append(torch.stack([values.sum(0), values.square().sum(0)]))
    joined = torch.cat([keys.pop(row) for row in range(len(rows))])
    mean, square = torch.stack(moments).sum(0) / len(joined)
    return joined, (square - mean.square()).clamp(min=0).sqrt()


def _readout(
    keys: Entries, yes: Bool[Tensor, " token"], no: Bool[Tensor, " token"]
) -> tuple[Float[Tensor, "layer head d"], Float[Tensor, ""]]:
    """A ridge regression to log-odds of 6 and -6, on evenly spread tokens of both kinds."""
    sides = [side.nonzero()[:, 0] for side in (yes, no)]
    if not (count := min(*map(len, sides), _MOST_TOKENS)):
        raise BridgelensError("A mark needs texts with values of both kinds, and other words too.")
    x = keys[torch.cat([side[torch.arange(count) * len(side) // count] for side in sides])]
    mean, scale = x.mean(0), x.std(0).clamp(min=1e-4)
    x = x.sub_(mean).div_(scale).flatten(1)
    gram = x @ x.T
    gram.diagonal().add_(0.03 * x.shape[1])
    odds = x.new_tensor([6, -6]).repeat_interleave(count)
    weight = (torch.linalg.solve(gram, odds) @ x).view_as(scale) / scale
    return weight, -(weight * mean).sum()
