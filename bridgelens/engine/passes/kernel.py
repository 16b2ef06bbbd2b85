"""Attention over keys that lie in several blocks, with one softmax over all of them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, pairwise

import torch
from einops import rearrange
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

from ...models.backend import Scoring
from ...models.products import attend_with_onednn, suits_onednn
from ...utils.devices import needs_gradient

Queries = Float[Tensor, "rows head query d"]
Weights = Float[Tensor, "rows head query key"]
Share = Float[Tensor, "rows query head"]
Bias = Float[Tensor, "rows heads_or_1 query key"]
Tile = tuple[slice, slice | Tensor, Bias]
"""Some queries, the keys that they can see, and the bias between them."""
Plan = list[tuple[slice, list[Tile]]]
"""Runs of blocks to join, each with its tiles."""

_FLOOR = -1e30
_FUSE_FROM = 8
"""From this many queries on, a fused kernel beats plain products."""
_JOIN_FROM = 128
"""From this many queries a key head on, copying blocks together costs less than it saves."""
_CPU_SCORES, _GPU_SCORES = 2**20, 2**27
"""How many scores to hold at once: on a CPU, few enough for its cache."""
_CPU_KEYS, _GPU_KEYS = 2**18, 2**22
"""Up to so many numbers, a decoding step joins its blocks of keys, to save operations."""
_QUERIES = 96
_CPU_FLASH = getattr(torch.ops.aten, "_scaled_dot_product_flash_attention_for_cpu", None)
"""Unlike the public function, this returns the log-sum-exp, by which blocks can be merged."""


@dataclass(slots=True)
class KeyBlocks:
    """All that one layer's queries attend to."""

    keys: Sequence[Float[Tensor, "rows key_head key d"]]
    values: Sequence[Float[Tensor, "rows key_head key d"]]
    bias: Bias
    """Added to the scores: a link's log weight, 0, or minus infinity on what is hidden."""
    spliced: int = 0
    """How many keys, from the first, belong to other agents."""
    plans: dict[bool, Plan] = field(default_factory=dict)
    """A memo, by whether the share is wanted, for all layers with this bias."""
    folded: list[Bias] = field(default_factory=list)
    """A memo of the bias as the fused kernel takes it. Autograd would keep one for each layer."""

    def of_rows(self, rows: slice) -> KeyBlocks:
        keys, values = ([block[rows] for block in blocks] for blocks in (self.keys, self.values))
        return KeyBlocks(keys, values, self.bias[rows], self.spliced)


def scores(q: Queries, reading: KeyBlocks, scoring: Scoring) -> Weights:
    return _scores_of_all([q], [reading], scoring)[0]


def _scores_of_all(
    queries: Sequence[Queries], readings: Sequence[KeyBlocks], scoring: Scoring
) -> list[Weights]:
    # Grouped heads are folded into the queries, so keys are never repeated.
    folded = [
        [(q * scoring.scale).reshape(*one.keys[0].shape[:2], -1, q.shape[-1])] * len(one.keys)
        for q, one in zip(queries, readings, strict=True)
    ]
    products, results = _products(folded, [one.keys for one in readings], transposed=True), []
    for q, reading, parts in zip(queries, readings, products, strict=True):
        found = _concat(parts, -1).reshape(*q.shape[:-1], -1).float()
        if scoring.softcap:
            found = found.div_(scoring.softcap).tanh_() * scoring.softcap
        results.append(found.add_(reading.bias))
    return results


def _products(
    factors: Sequence[Sequence[Tensor]], blocks: Sequence[Sequence[Tensor]], transposed: bool
) -> list[list[Tensor]]:
    """Each factor times its block. A block that several forks hold is read from memory once."""
    users: dict[int, list[tuple[int, int]]] = {}
    for fork, own in enumerate(blocks):
        for place, block in enumerate(own):
            users.setdefault(id(block), []).append((fork, place))
    found = [list(own) for own in factors]
    for some in users.values():
        block, parts = blocks[some[0][0]][some[0][1]], [found[fork][at] for fork, at in some]
        product = _concat(parts, 2) @ (block.mT if transposed else block)
        split = product.split_with_sizes([x.shape[2] for x in parts], 2) if some[1:] else [product]
        for (fork, place), part in zip(some, split, strict=True):
            found[fork][place] = part
    return found


def softmax(found: Weights, scoring: Scoring) -> Weights:
    if scoring.sinks is None:
        return found.softmax(dim=-1)
    sinks = scoring.sinks.float()[:, None, None].expand(*found.shape[:-1], 1)
    return torch.cat([found, sinks], dim=-1).softmax(dim=-1)[..., :-1]


def weights(q: Queries, reading: KeyBlocks, scoring: Scoring) -> Weights:
    return softmax(scores(q, reading, scoring), scoring)


def mix(pattern: Weights, reading: KeyBlocks) -> Queries:
    return _mix_of_all([pattern], [reading])[0]


def _mix_of_all(patterns: Sequence[Weights], readings: Sequence[KeyBlocks]) -> list[Queries]:
    shares = [
        pattern.to(one.values[0].dtype)
        .reshape(*one.values[0].shape[:2], -1, pattern.shape[-1])
        .split_with_sizes([block.shape[2] for block in one.values], dim=-1)
        for pattern, one in zip(patterns, readings, strict=True)
    ]
    products = _products(shares, [one.values for one in readings], transposed=False)
    return [
        sum(rest, first).reshape(*pattern.shape[:-1], -1)
        for pattern, (first, *rest) in zip(patterns, products, strict=True)
    ]


def attend_forks(
    queries: Sequence[Queries], readings: Sequence[KeyBlocks], scoring: Scoring
) -> list[Queries]:
    """One decoding step of several forks, which spends most of its time reading their keys."""
    patterns = [softmax(x, scoring) for x in _scores_of_all(queries, readings, scoring)]
    return _mix_of_all(patterns, readings)


def share(pattern: Weights, reading: KeyBlocks) -> Share:
    """The share of attention on spliced keys: beta of Eq. 1 in "Mine or Yours?"."""
    spliced = pattern[..., : reading.spliced].sum(dim=-1)
    return rearrange(spliced, "rows head query -> rows query head")


def attend(
    q: Queries, reading: KeyBlocks, scoring: Scoring, with_share: bool = False
) -> tuple[Queries, Share | None]:
    """Each head's output and, if asked for, its `share`."""
    rows, heads, queries, _ = q.shape
    if queries >= _FUSE_FROM and _is_usual(reading, scoring):
        # The log-sum-exp by which the CPU's blocks are merged carries no gradient.
        if q.is_cpu and not needs_gradient(q, *reading.keys, *reading.values):
            if q.dtype == torch.bfloat16:
                return _in_bfloat16(q, reading, scoring.scale, with_share)
            if _CPU_FLASH is not None and q.shape[-1] == reading.values[0].shape[-1]:
                return _block_by_block(q, reading, scoring.scale, with_share)
        if not with_share:
            return _attend_fused(q, reading, scoring.scale), None

    budget = (_CPU_SCORES if q.is_cpu else _GPU_SCORES) // (heads * reading.bias.shape[-1])
    step = max(1, budget // queries)
    outputs, shares = [], []
    for start in range(0, rows, step):
        part = slice(start, start + step)
        some, asking = (reading.of_rows(part), q[part]) if step < rows else (reading, q)
        done = []
        for few, bias in zip(
            *(x.split(max(budget, 1), 2) for x in (asking, some.bias)), strict=True
        ):
            pattern = weights(few, replace(some, bias=bias), scoring)
            done.append((mix(pattern, some), share(pattern, some) if with_share else few))
        outputs.append(_concat([z for z, _ in done], 2))
        shares += [_concat([beta for _, beta in done], 1)] if with_share else []
    return _concat(outputs, 0), _concat(shares, 0) if with_share else None


def attend_step(q: Queries, reading: KeyBlocks, scoring: Scoring) -> Float[Tensor, "rows 1 head d"]:
    """One query a row. With few keys, issuing operations takes longer than their arithmetic."""
    bias, (rows, groups, _, d) = reading.bias, reading.keys[0].shape
    is_few = rows * groups * bias.shape[3] * d <= (_CPU_KEYS if q.is_cpu else _GPU_KEYS)
    if not (is_few and _is_usual(reading, scoring)):
        return mix(weights(q, reading, scoring), reading).transpose(1, 2)
    if not reading.folded:
        reading.folded.append(_fold(bias.to(q.dtype), q.shape[1] // groups))
    keys, values = _concat(reading.keys, 2), _concat(reading.values, 2)
    folded = q.reshape(rows, groups, -1, d)
    z = scaled_dot_product_attention(folded, keys, values, reading.folded[0], scale=scoring.scale)
    return z.reshape(rows, 1, q.shape[1], -1)


def _is_usual(reading: KeyBlocks, scoring: Scoring) -> bool:
    """Whether a fused kernel computes this attention."""
    return not (scoring.softcap or scoring.sinks is not None or reading.bias.requires_grad)


def _fold(bias: Bias, group: int) -> Bias:
    """The bias for queries into which each group of heads has been folded."""
    rows, heads, queries, count = bias.shape
    bias = bias.expand(-1, max(heads, group), -1, -1).reshape(rows, -1, group * queries, count)
    # CUDA's efficient kernel copies a bias whose strides are not multiples of 8.
    return pad(bias, (0, -count % 8)).contiguous()[..., :count]


def _attend_fused(q: Queries, reading: KeyBlocks, scale: float) -> Queries:
    """CUDA has a fused kernel for a bias or for grouped heads, but none for both.

    So a group's heads are folded into its queries. Those go a few at a time, which also bounds the
    scores that a device without such a kernel holds.
    """
    keys, values = _concat(reading.keys, 2), _concat(reading.values, 2)
    (rows, heads, _, d), groups = q.shape, keys.shape[1]
    step = max(1, _GPU_SCORES // (rows * heads * keys.shape[2]))
    if not reading.folded:
        parts = reading.bias.to(q.dtype).split(step, 2)
        reading.folded.extend(_fold(bias, heads // groups) for bias in parts)
    outputs = []
    for few, bias in zip(q.split(step, 2), reading.folded, strict=True):
        folded = few.reshape(rows, groups, -1, d)
        z = scaled_dot_product_attention(folded, keys, values, bias, scale=scale)
        outputs.append(z.reshape(*few.shape[:-1], -1))
    return _concat(outputs, 2)


def _in_bfloat16(
    q: Queries, reading: KeyBlocks, scale: float, with_share: bool
) -> tuple[Queries, Share | None]:
    """On a CPU, bfloat16 products over joined keys are over twice as fast as the flash kernel."""
    if with_share not in reading.plans:
        tiles = _tiles(reading.bias.to(q.dtype), _QUERIES, from_first=True)
        reading.plans[with_share] = [(slice(None), tiles)]
    [(_, tiles)] = reading.plans[with_share]
    keys, values = _concat(reading.keys, 2), _concat(reading.values, 2)
    rows, heads, length, d = q.shape
    z = q.new_empty(rows, length, heads, values.shape[-1]).transpose(1, 2)
    beta = torch.empty(rows, heads, length) if with_share else None
    for queries, seen, bias in tiles:
        step = max(1, _CPU_SCORES // (heads * bias.shape[2] * bias.shape[3]))
        for part in (slice(start, start + step) for start in range(0, rows, step)):
            k, v = (x[part, :, seen].flatten(0, 1) for x in (keys, values))
            folded = q[part, :, queries].reshape(len(k), -1, d)
            # The product adds the bias before it rounds, so rounding favours neither KV cache.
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
    q: Queries, reading: KeyBlocks, scale: float, with_share: bool
) -> tuple[Queries, Share | None]:
    """Attends to each run of blocks apart, and mixes the outputs by their masses."""
    if with_share not in reading.plans:
        reading.plans[with_share] = _plan(q, reading, with_share)
    q = q.contiguous()
    outputs, masses, spliced = [], [], 0
    starts = [0, *accumulate(block.shape[2] for block in reading.keys)]
    for blocks, tiles in reading.plans[with_share]:
        k, v = _concat(reading.keys[blocks], 2), _concat(reading.values[blocks], 2)
        done = [
            _flash(q[:, :, queries], k[:, :, keys], v[:, :, keys], bias, scale)
            for queries, keys, bias in tiles
        ]
        outputs.append(_concat([output for output, _ in done], 2))
        masses.append(_concat([mass for _, mass in done], 2))
        spliced += starts[blocks.start] < reading.spliced
    parts = torch.stack(masses).softmax(dim=0)
    z = outputs[0] * parts[0, ..., None]
    for output, part in zip(outputs[1:], parts[1:], strict=True):
        z.addcmul_(output, part[..., None])
    return z.to(q.dtype), parts[:spliced].sum(dim=0).mT if with_share else None


def _plan(q: Queries, reading: KeyBlocks, with_share: bool) -> Plan:
    """Joins neighbouring blocks that all of a row's queries see alike, and tiles the others."""
    # A finite floor gives a wholly hidden block no mass; minus infinity would give it some.
    bias = reading.bias.clamp(min=_FLOOR)
    group, queries = q.shape[1] // reading.keys[0].shape[1], q.shape[2]
    alike = (bias == bias[:, :1, :1]).flatten(0, 2).all(dim=0)
    edges = [0, *accumulate(block.shape[2] for block in reading.keys)]
    cuts = [0]
    for block, at in enumerate(edges[1:-1], start=1):
        joins = group * queries >= _JOIN_FROM and alike[edges[block - 1] : edges[block + 1]].all()
        if not joins or (with_share and at == reading.spliced):
            cuts.append(block)
    plan: Plan = []
    for start, stop in pairwise([*cuts, len(reading.keys)]):
        keys = slice(edges[start], edges[stop])
        tiles: list[Tile] = [(slice(None), slice(None), bias[:, :1, :1, keys].contiguous())]
        if not alike[keys].all():
            tiles = _tiles(bias[..., keys], 32 if queries < 256 else 64)
        plan.append((slice(start, stop), tiles))
    return plan


def _tiles(bias: Bias, step: int, from_first: bool = False) -> list[Tile]:
    """Covers the visible scores, leaving out later keys and those of other branches."""
    tiles: list[Tile] = []
    for queries in (slice(start, start + step) for start in range(0, bias.shape[2], step)):
        seen = (bias[:, :, queries] > _FLOOR).flatten(0, 2).any(dim=0).nonzero()[:, 0]
        first, last = seen[[0, -1]].tolist() if len(seen) else (0, 0)
        keys: slice | Tensor = slice(0 if from_first else first, last + 1)
        if not from_first and 4 * len(seen) < 3 * (last - first):
            keys = seen
        tiles.append((queries, keys, bias[:, :, queries][..., keys].contiguous()))
    return tiles


def _flash(q: Queries, k: Tensor, v: Tensor, bias: Bias, scale: float) -> tuple[Queries, Tensor]:
    """One block's output, and the log of its mass. The block must not be empty."""
    assert _CPU_FLASH is not None
    folded = q.reshape(len(q), k.shape[1], -1, q.shape[-1]) if bias.shape[1:3] == (1, 1) else q
    if suits_onednn(folded, bias):
        z, mass = attend_with_onednn(folded * scale, k, v, bias[:, 0, 0])
    else:
        bias = bias.double() if q.dtype == torch.float64 else bias
        z, mass = _CPU_FLASH(folded, k, v, attn_mask=bias, scale=scale)
    return z.reshape(q.shape), mass.reshape(q.shape[:-1])


def _concat(parts: Sequence[Tensor], dim: int) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(list(parts), dim=dim)
