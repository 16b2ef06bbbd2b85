"""Steering vectors from contrasting prompts."""

from __future__ import annotations

from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from ..context import Context
from ..edges import Record
from ..engine.inputs.encoding import split_rows
from ..errors import BridgelensError
from ..graph import Graph
from ..model import Model
from ..models.sites import by_key
from ..specs.positions import Positions, frozen_positions, row_counts

_BATCH = 32


def steering_vector(
    model: Model, positive: Any, negative: Any, site: str, *, positions: Positions = -1
) -> Float[Tensor, "... width"]:
    """The mean activation over the `positive` prompts minus that over the `negative` ones.

    Args:
        model: From `bl.load`.
        positive: Prompts to steer towards, as rows of an input.
        negative: Prompts to steer away from.
        site: One site.
        positions: Each prompt's tokens, by default the last. They are averaged first, so every
            prompt counts equally.
    """
    graph = Graph(Record("prompt", site, positions=positions))
    start = Context(model, graph)
    if "*" in site or by_key(site):
        raise BridgelensError(f"{site!r} has no single vector. Name one layer, and not a pattern.")
    per_row = row_counts(frozen_positions("positions", positions))

    def mean(prompts: Any) -> Tensor:
        rows, means = split_rows(prompts), []
        step = max(len(rows) if per_row else _BATCH, 1)
        for first in range(0, max(len(rows), 1), step):
            ctx = start.fork()
            ctx.feed({"prompt": rows[first : first + step]})
            cache = ctx.cache("prompt")
            counts = (cache.positions[site] >= 0).sum(dim=1).to(cache[site].device)
            sums = cache[site].float().sum(dim=1)[counts > 0]
            means.append(sums / counts[counts > 0].view(-1, *[1] * (sums.ndim - 1)))
        return torch.cat(means).mean(dim=0)

    return mean(positive) - mean(negative)
