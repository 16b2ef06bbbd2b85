"""The question phase of the ownership study: A answers while it reads B's memory."""

from __future__ import annotations

import torch
from pandas import DataFrame, concat
from torch import Tensor

from .race import race
from .setup import LINK, WEIGHT, Setup

QUESTIONS, LENGTH, OPENING = 4, 46, 5
LABELS = [33, 34, 35, 36]


def benchmark(setup: Setup) -> DataFrame:
    """All start from two unlinked memories. Tokens are random, but for a chat turn's opening."""
    ctx, own, other = setup.memories()

    def asking(questions: Tensor) -> DataFrame:
        def ours() -> Tensor:
            posed = [(ids, [[label] for label in LABELS]) for ids in questions]
            return torch.stack(ctx.fork(LINK).score_many("A", posed))

        def stock(**how: bool) -> Tensor:
            joined = own.linked(other, WEIGHT)
            logits = [joined.read(ids, **how).logits for ids in questions.tolist()]
            return torch.stack(logits).log_softmax(-1)[..., LABELS]

        peers = {
            "stock, one pass a question": lambda: stock(copied=True),
            "the same, sparing a copy of the cache": stock,
        }
        slow = {"the paper's method": lambda: stock(one_at_a_time=True)}
        return race(setup.model, ours, peers, slow, setup.repeats)

    unrelated = setup.ids(QUESTIONS * setup.rows, LENGTH).unflatten(0, (QUESTIONS, -1))
    chat = unrelated.clone()
    chat[..., :OPENING] = chat[0, 0, :OPENING].clone()
    return concat({"chat turns": asking(chat), "nothing shared": asking(unrelated)})
