"""Attention over keys that lie in several blocks, with one softmax over all of them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from einops import rearrange
from jaxtyping import Float
from torch import Tensor

from ..models.driver import Scoring

Queries = Float[Tensor, "rows head query d"]
Weights = Float[Tensor, "rows head query key"]

_FUSE_FROM = 8
"""From this many queries on, joining the blocks for the fused kernel pays for the copy."""
_CPU_SCORES, _GPU_SCORES = 2**20, 2**27
"""How many scores to hold at once: on a CPU, few enough for its cache."""
_FUSED_QUERIES = 192


@dataclass(frozen=True)
class Reading:
    """All that one layer's queries attend to. The last `query` keys are their own."""

    keys: Sequence[Float[Tensor, "rows key_head key d"]]
    values: Sequence[Float[Tensor, "rows key_head key d"]]
    bias: Float[Tensor, "rows #head query key"]
    """Added to the scores: a link's log weight, 0, or minus infinity on what is hidden."""
    spliced: int = 0
    """How many keys, from the first, belong to other agents."""

    def of_rows(self, rows: slice) -> Reading:
        keys, values = ([block[rows] for block in blocks] for blocks in (self.keys, self.values))
        return Reading(keys, values, self.bias[rows], self.spliced)


def weights(q: Queries, reading: Reading, scoring: Scoring) -> Weights:
    # Grouped heads are folded into the queries, so keys are never repeated.
    folded = (q * scoring.scale).reshape(len(q), reading.keys[0].shape[1], -1, q.shape[-1])
    scores = torch.cat([folded @ block.mT for block in reading.keys], dim=-1)
    scores = scores.view(*q.shape[:-1], -1).float()
    if scoring.softcap:
        scores = scores.div_(scoring.softcap).tanh_().mul_(scoring.softcap)
    scores += reading.bias
    if scoring.sinks is None:
        return scores.softmax(dim=-1)
    sinks = scoring.sinks.float()[:, None, None].expand(*q.shape[:-1], 1)
    return torch.cat([scores, sinks], dim=-1).softmax(dim=-1)[..., :-1]


def mix(pattern: Weights, reading: Reading) -> Queries:
    first = reading.values[0]
    folded = pattern.to(first.dtype).reshape(*first.shape[:2], -1, pattern.shape[-1])
    shares = folded.split([block.shape[2] for block in reading.values], dim=-1)
    z = shares[0] @ first
    for share, block in zip(shares[1:], reading.values[1:], strict=True):
        z += share @ block
    return z.view(*pattern.shape[:-1], -1)


def share(pattern: Weights, reading: Reading) -> Float[Tensor, "rows query head"]:
    """The share of attention on spliced keys: beta of Eq. 1 in "Mine or Yours?"."""
    return rearrange(
        pattern[..., : reading.spliced].sum(dim=-1), "rows head query -> rows query head"
    )


def attend(
    q: Queries, reading: Reading, scoring: Scoring, with_share: bool = False
) -> tuple[Queries, Float[Tensor, "rows query head"] | None]:
    """Each head's output and, if asked for, its `share`."""
    rows, heads, queries, _ = q.shape
    needs_weights = scoring.softcap or scoring.sinks is not None or (with_share and reading.spliced)
    if queries >= _FUSE_FROM and not needs_weights:
        zeros = torch.zeros(rows, queries, heads, device=q.device) if with_share else None
        return _fused(q, reading, scoring.scale), zeros

    budget = _CPU_SCORES if q.is_cpu else _GPU_SCORES
    step = max(1, budget // (heads * queries * reading.bias.shape[-1]))
    outputs, shares = [], []
    for start in range(0, rows, step):
        part = slice(start, start + step)
        some = reading.of_rows(part) if step < rows else reading
        pattern = weights(q[part], some, scoring)
        outputs.append(mix(pattern, some))
        if with_share:
            shares.append(share(pattern, some))
    return _joined(outputs, 0), _joined(shares, 0) if with_share else None


def _fused(q: Queries, reading: Reading, scale: float) -> Queries:
    keys, values = _joined(reading.keys, 2), _joined(reading.values, 2)
    queries = q.shape[2]
    step = _FUSED_QUERIES if q.is_cpu else queries
    outputs = []
    for start in range(0, queries, step):
        # No query sees a key that comes after it, so those are not even scored.
        part, seen = slice(start, start + step), keys.shape[2] - queries + start + step
        outputs.append(
            torch.nn.functional.scaled_dot_product_attention(
                q[:, :, part],
                keys[:, :, :seen],
                values[:, :, :seen],
                attn_mask=reading.bias[:, :, part, :seen].to(q.dtype),
                scale=scale,
                enable_gqa=True,
            )
        )
    return _joined(outputs, 2)


def _joined(parts: Sequence[Tensor], dim: int) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(list(parts), dim=dim)
