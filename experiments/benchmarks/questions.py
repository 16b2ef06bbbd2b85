"""The question phase of the ownership study: A answers while it reads B's memory."""

from __future__ import annotations

import torch
from pandas import DataFrame, concat
from torch import Tensor

import bridgelens as bl

from .race import race
from .setup import MEMORY, WEIGHT, Setup
from .stock import Copy

QUESTIONS, LENGTH, OPENING = 4, 46, 5
LABELS = [33, 34, 35, 36]


def benchmark(setup: Setup) -> DataFrame:
    """The tokens are random, but for the few with which every user turn of a chat opens."""
    linked, joined = memories(setup)

    def asking(questions: Tensor) -> DataFrame:
        def ours() -> Tensor:
            choices = [[label] for label in LABELS]
            return torch.stack(linked.score_many("A", [(ids, choices) for ids in questions]))

        def stock(one_at_a_time: bool) -> Tensor:
            logits = [joined.read(ids, one_at_a_time).logits for ids in questions.tolist()]
            return torch.stack(logits).log_softmax(-1)[..., LABELS]

        peers = {"stock, one pass a question": lambda: stock(False)}
        slow = {"the paper's method": lambda: stock(True)}
        return race(setup.model, ours, peers, slow, setup.repeats)

    unrelated = setup.ids(QUESTIONS * setup.rows, LENGTH).unflatten(0, (QUESTIONS, -1))
    chat = unrelated.clone()
    chat[..., :OPENING] = chat[0, 0, :OPENING].clone()
    return concat({"chat turns": asking(chat), "nothing shared": asking(unrelated)})


@torch.no_grad()
def memories(setup: Setup) -> tuple[bl.Context, Copy]:
    """A reading B, in bridgelens and on the stock model."""
    own, other = setup.ids(2, setup.rows, MEMORY).tolist()
    ctx = bl.Context(setup.model)
    ctx.feed({"A": own, "B": other})
    empty = Copy.empty(setup.stock, setup.rows)
    linked = ctx.fork(bl.Graph(bl.Splice("B", "A", weight=WEIGHT)))
    return linked, empty.read(own).linked(empty.read(other), WEIGHT)
