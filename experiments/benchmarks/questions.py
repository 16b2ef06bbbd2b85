"""The question phase of the ownership study: A answers while it reads B's memory."""

from __future__ import annotations

import math
from typing import Any

import torch
from pandas import DataFrame, concat
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

import bridgelens as bl

from .race import race

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROWS, MEMORY, QUESTIONS, LENGTH, WEIGHT = 8, 350, 4, 46, 2.0
LABELS = [33, 34, 35, 36]
OPENING = "<|im_end|>\n<|im_start|>user\n"


def benchmark(dtype: torch.dtype, device: str, repeats: int) -> DataFrame:
    """The tokens are random, but for the five with which every user turn of a chat opens."""
    stock = AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype).to(device)
    draw = torch.Generator().manual_seed(0)
    own, other = torch.randint(100, 20000, (2, ROWS, MEMORY), generator=draw).to(device)
    unrelated = torch.randint(100, 20000, (QUESTIONS, ROWS, LENGTH), generator=draw).to(device)

    ctx = bl.Context(bl.load(stock))
    ctx.feed({"A": own, "B": other})
    linked = ctx.fork(bl.Graph(bl.Splice("B", "A", weight=WEIGHT)))
    with torch.no_grad():
        caches = [stock(ids, logits_to_keep=1).past_key_values.layers for ids in (other, own)]
    memory = [
        (torch.cat([b.keys, a.keys], dim=2), torch.cat([b.values, a.values], dim=2))
        for b, a in zip(*caches, strict=True)
    ]

    def asking(questions: Tensor) -> DataFrame:
        def ours() -> Tensor:
            choices = [[label] for label in LABELS]
            return torch.stack(linked.score_many("A", [(ids, choices) for ids in questions]))

        def in_steps(size: int) -> Tensor:
            return torch.stack([_ask(stock, memory, ids, size) for ids in questions])

        return race(
            {"bridgelens": ours, "stock, one pass per question": lambda: in_steps(LENGTH)},
            {"stock, a token at a time": lambda: in_steps(1)},
            repeats,
        )

    opening = AutoTokenizer.from_pretrained(MODEL).encode(OPENING)
    chat = unrelated.clone()
    chat[..., : len(opening)] = torch.tensor(opening)
    return concat({"chat turns": asking(chat), "nothing shared": asking(unrelated)})


def _ask(stock: Any, memory: list[tuple[Tensor, Tensor]], ids: Tensor, size: int) -> Tensor:
    """Reads a question from a copy of both caches, `size` tokens at a time."""
    cache = DynamicCache(memory)
    mask = torch.full((LENGTH, 2 * MEMORY + LENGTH), -torch.inf).triu(2 * MEMORY + 1)
    mask[:, :MEMORY] = math.log(WEIGHT)
    mask = mask.to(stock.device, stock.dtype)
    for start in range(0, LENGTH, size):
        stop = start + size
        logits = stock(
            ids[:, start:stop],
            past_key_values=cache,
            position_ids=torch.arange(MEMORY + start, MEMORY + stop, device=stock.device)[None],
            attention_mask=mask[None, None, start:stop, : 2 * MEMORY + stop],
            logits_to_keep=1,
        ).logits
    return logits[:, -1].float().log_softmax(dim=-1)[:, LABELS]
