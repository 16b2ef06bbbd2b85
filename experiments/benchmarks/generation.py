"""Greedy generation under an empty graph."""

from __future__ import annotations

import torch
from pandas import DataFrame, concat
from torch import Tensor
from transformers import AutoModelForCausalLM

import bridgelens as bl

from .questions import MODEL
from .race import race

PROMPT, TOKENS = 32, 48


def benchmark(dtype: torch.dtype, device: str, repeats: int) -> DataFrame:
    stock = AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype).to(device)
    model = bl.load(stock)

    def with_rows(rows: int) -> DataFrame:
        draw = torch.Generator().manual_seed(0)
        ids = torch.randint(100, 20000, (rows, PROMPT), generator=draw).to(device)

        def ours() -> Tensor:
            ctx = bl.Context(model)
            ctx.feed({"A": ids})
            return torch.tensor(ctx.generate("A", max_tokens=TOKENS, stop=False)["A"].tokens)

        def theirs() -> Tensor:
            lengths = {"min_new_tokens": TOKENS, "max_new_tokens": TOKENS}
            mask = torch.ones_like(ids)
            return stock.generate(ids, attention_mask=mask, do_sample=False, **lengths)[:, PROMPT:]

        return race({"bridgelens": ours, "stock generate": theirs}, {}, repeats)

    return concat({"1 row": with_rows(1), "8 rows": with_rows(8)})
