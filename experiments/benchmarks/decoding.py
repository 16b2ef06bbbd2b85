"""Greedy decoding, under a memory link and under an empty graph."""

from __future__ import annotations

import torch
from pandas import DataFrame, concat
from torch import Tensor

import bridgelens as bl

from .questions import memories
from .race import race
from .setup import Setup

PROMPT, TOKENS = 32, 48


def benchmark(setup: Setup) -> DataFrame:
    """`difference` is between token ids."""
    linked, joined = memories(setup)
    peer = {"stock, joined caches": lambda: joined.generate(TOKENS, ())[1]}
    tables = {"linked": race(setup.model, lambda: _ours(linked.fork()), peer, {}, setup.repeats)}
    for rows in (1, setup.rows):
        tables[f"empty graph, {rows} x {PROMPT}"] = _unlinked(setup, setup.ids(rows, PROMPT))
    return concat(tables)


def _ours(ctx: bl.Context) -> Tensor:
    return torch.tensor(ctx.generate("A", max_tokens=TOKENS, stop=[])["A"].tokens)


def _unlinked(setup: Setup, ids: Tensor) -> DataFrame:
    def ours() -> Tensor:
        ctx = bl.Context(setup.model)
        ctx.feed({"A": ids})
        return _ours(ctx)

    def stock() -> Tensor:
        given = ids.to(setup.device)
        how = {"do_sample": False, "max_new_tokens": TOKENS, "eos_token_id": None}
        return setup.stock.generate(given, attention_mask=torch.ones_like(given), **how)[:, PROMPT:]

    return race(setup.model, ours, {"stock generate": stock}, {}, setup.repeats)
