"""Greedy decoding, under a memory link and under an empty graph."""

from __future__ import annotations

import torch
from pandas import DataFrame, concat
from torch import Tensor

import bridgelens as bl

from .race import race
from .setup import LINK, WEIGHT, Setup

PROMPT, TOKENS = 32, 48


def benchmark(setup: Setup) -> DataFrame:
    """`difference` is between token ids."""
    ctx, own, other = setup.memories()
    peer = {"stock, joined caches": lambda: own.linked(other, WEIGHT).generate(TOKENS, ())[1]}
    tables = {"linked": race(setup.model, lambda: _ours(ctx.fork(LINK)), peer, {}, setup.repeats)}
    for rows in (1, setup.rows):
        tables[f"empty graph, rows: {rows}"] = _race_unlinked(setup, setup.ids(rows, PROMPT))
    return concat(tables)


def _ours(ctx: bl.Context) -> Tensor:
    return torch.tensor(ctx.generate("A", max_tokens=TOKENS, stop=[])["A"].tokens)


def _race_unlinked(setup: Setup, ids: Tensor) -> DataFrame:
    def ours() -> Tensor:
        ctx = bl.Context(setup.model)
        ctx.feed({"A": ids})
        return _ours(ctx)

    def stock() -> Tensor:
        given = ids.to(setup.model.device)
        greedy = {"do_sample": False, "repetition_penalty": 1.0, "eos_token_id": None}
        mask = torch.ones_like(given)
        ids_out = setup.stock.generate(given, attention_mask=mask, max_new_tokens=TOKENS, **greedy)
        return ids_out[:, PROMPT:]

    return race(setup.model, ours, {"stock generate": stock}, {}, setup.repeats)
