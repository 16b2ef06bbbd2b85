"""Attention over keys that lie in several blocks, with one softmax over all of them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from einops import rearrange
from jaxtyping import Float
from torch import Tensor

from ..models.driver import Scoring

Queries = Float[Tensor, "rows head query d"]
Weights = Float[Tensor, "rows head query key"]
Share = Float[Tensor, "rows query head"]
Bias = Float[Tensor, "rows heads_or_1 query key"]
Tile = tuple[slice, slice, Bias]
"""Some queries, the keys that they can see, and the bias between them."""

_FLOOR = -1e30
_FUSE_FROM = 8
"""From this many queries on, a fused kernel beats plain products."""
_CPU_SCORES, _GPU_SCORES = 2**20, 2**27
"""How many scores to hold at once: on a CPU, few enough for its cache."""
_QUERIES = 96
_CPU_FLASH = getattr(torch.ops.aten, "_scaled_dot_product_flash_attention_for_cpu", None)
"""Unlike the public function, this returns the log-sum-exp, by which blocks can be merged."""


@dataclass(frozen=True)
class Reading:
    """All that one layer's queries attend to."""

    keys: Sequence[Float[Tensor, "rows key_head key d"]]
    values: Sequence[Float[Tensor, "rows key_head key d"]]
    bias: Bias
    """Added to the scores: a link's log weight, 0, or minus infinity on what is hidden."""
    spliced: int = 0
    """How many keys, from the first, belong to other agents."""
    tiles: list[list[Tile]] = field(default_factory=list)
    """A memo of each block's tiles, which layers with the same bias can share."""

    def of_rows(self, rows: slice) -> Reading:
        keys, values = ([block[rows] for block in blocks] for blocks in (self.keys, self.values))
        return Reading(keys, values, self.bias[rows], self.spliced)


def weights(q: Queries, reading: Reading, scoring: Scoring) -> Weights:
    # Grouped heads are folded into the queries, so keys are never repeated.
    folded = (q * scoring.scale).reshape(len(q), reading.keys[0].shape[1], -1, q.shape[-1])
    scores = _joined([folded @ block.mT for block in reading.keys], -1)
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
    shares = folded.split_with_sizes([block.shape[2] for block in reading.values], dim=-1)
    z = shares[0] @ first
    for share, block in zip(shares[1:], reading.values[1:], strict=True):
        z += share @ block
    return z.view(*pattern.shape[:-1], -1)


def share(pattern: Weights, reading: Reading) -> Share:
    """The share of attention on spliced keys: beta of Eq. 1 in "Mine or Yours?"."""
    spliced = pattern[..., : reading.spliced].sum(dim=-1)
    return rearrange(spliced, "rows head query -> rows query head")


def attend(
    q: Queries, reading: Reading, scoring: Scoring, with_share: bool = False
) -> tuple[Queries, Share | None]:
    """Each head's output and, if asked for, its `share`."""
    rows, heads, queries, _ = q.shape
    if queries >= _FUSE_FROM and not scoring.softcap and scoring.sinks is None:
        if q.is_cpu and q.dtype == torch.bfloat16:
            return _in_bfloat16(q, reading, scoring.scale, with_share)
        if q.is_cpu and _CPU_FLASH is not None:
            return _block_by_block(q, reading, scoring.scale, with_share)
        if not with_share:
            keys, values = _joined(reading.keys, 2), _joined(reading.values, 2)
            fused = torch.nn.functional.scaled_dot_product_attention
            bias = reading.bias.to(q.dtype)
            return fused(q, keys, values, bias, scale=scoring.scale, enable_gqa=True), None

    budget = _CPU_SCORES if q.is_cpu else _GPU_SCORES
    step = max(1, budget // (heads * queries * reading.bias.shape[-1]))
    outputs, shares = [], []
    for start in range(0, rows, step):
        part = slice(start, start + step)
        some, asking = (reading.of_rows(part), q[part]) if step < rows else (reading, q)
        pattern = weights(asking, some, scoring)
        outputs.append(mix(pattern, some))
        if with_share:
            shares.append(share(pattern, some))
    return _joined(outputs, 0), _joined(shares, 0) if with_share else None


def _in_bfloat16(
    q: Queries, reading: Reading, scale: float, with_share: bool
) -> tuple[Queries, Share | None]:
    """On a CPU, bfloat16 products over joined keys are over twice as fast as the flash kernel."""
    if not reading.tiles:
        reading.tiles.append(_tiles(reading.bias.to(q.dtype), _QUERIES, from_first=True))
    keys, values = _joined(reading.keys, 2), _joined(reading.values, 2)
    rows, heads, length, d = q.shape
    z = q.new_empty(rows, length, heads, values.shape[-1]).transpose(1, 2)
    beta = torch.empty(rows, heads, length) if with_share else None
    for queries, seen, bias in reading.tiles[0]:
        step = max(1, _CPU_SCORES // (heads * bias.shape[2] * bias.shape[3]))
        for part in (slice(start, start + step) for start in range(0, rows, step)):
            k, v = (x[part, :, seen].flatten(0, 1) for x in (keys, values))
            folded = q[part, :, queries].reshape(len(k), -1, d)
            # The product adds the bias before it rounds, so rounding favours neither memory.
            scores = (
                bias[part].expand(-1, heads, -1, -1).clone(memory_format=torch.contiguous_format)
            )
            scores.view(*folded.shape[:2], -1).baddbmm_(folded, k.mT, alpha=scale)
            pattern = scores.softmax(dim=-1)
            mixed = pattern.view(*folded.shape[:2], -1) @ v
            z[part, :, queries] = mixed.view(*pattern.shape[:3], -1)
            if beta is not None:
                spliced, own = (
                    x.sum(-1).float() for x in pattern.tensor_split([reading.spliced], -1)
                )
                beta[part, :, queries] = spliced / (spliced + own)
    return z, None if beta is None else beta.mT


def _block_by_block(
    q: Queries, reading: Reading, scale: float, with_share: bool
) -> tuple[Queries, Share | None]:
    """Attends to each block where it lies, and mixes the outputs by the blocks' masses."""
    widths = [block.shape[2] for block in reading.keys]
    if not reading.tiles:
        # A finite floor gives a wholly hidden block no mass; minus infinity would give it some.
        biases = reading.bias.clamp(min=_FLOOR).split_with_sizes(widths, dim=-1)
        reading.tiles.extend(map(_flash_tiles, biases))
    q = q.contiguous()
    outputs, masses = [], []
    for k, v, tiles in zip(reading.keys, reading.values, reading.tiles, strict=True):
        done = [
            _flash(q[:, :, queries], k[:, :, keys], v[:, :, keys], bias, scale)
            for queries, keys, bias in tiles
        ]
        outputs.append(_joined([output for output, _ in done], 2))
        masses.append(_joined([mass for _, mass in done], 2))
    parts = torch.stack(masses).softmax(dim=0)
    z = outputs[0] * parts[0, ..., None]
    for output, part in zip(outputs[1:], parts[1:], strict=True):
        z.addcmul_(output, part[..., None])
    spliced = sum(sum(widths[:block]) < reading.spliced for block in range(len(widths)))
    return z.to(q.dtype), parts[:spliced].sum(dim=0).mT if with_share else None


def _flash_tiles(bias: Bias) -> list[Tile]:
    if bias.shape[1] == 1 and (bias == bias[:, :, :1]).all():
        return [(slice(None), slice(None), bias[:, :, :1].contiguous())]
    return _tiles(bias, max(32, bias.shape[2] // 6))


def _tiles(bias: Bias, step: int, from_first: bool = False) -> list[Tile]:
    """Covers the visible scores, leaving out later keys and those of other branches."""
    tiles = []
    for queries in (slice(start, start + step) for start in range(0, bias.shape[2], step)):
        seen = (bias[:, :, queries] > _FLOOR).flatten(0, 2).any(dim=0).nonzero()
        first, last = seen[[0, -1], 0].tolist() if len(seen) else (0, 0)
        keys = slice(0 if from_first else first, last + 1)
        tiles.append((queries, keys, bias[:, :, queries, keys].contiguous()))
    return tiles


def _flash(q: Queries, k: Tensor, v: Tensor, bias: Bias, scale: float) -> tuple[Queries, Tensor]:
    """One block's output, and the log of its mass. The block must not be empty."""
    assert _CPU_FLASH is not None
    folded = q.reshape(len(q), k.shape[1], -1, q.shape[-1]) if bias.shape[1:3] == (1, 1) else q
    bias = bias.double() if q.dtype == torch.float64 else bias
    z, mass = _CPU_FLASH(folded, k, v, attn_mask=bias, scale=scale)
    return z.reshape(q.shape), mass.reshape(q.shape[:-1])


def _joined(parts: Sequence[Tensor], dim: int) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(list(parts), dim=dim)
