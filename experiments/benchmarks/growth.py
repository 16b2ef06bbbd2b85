"""Awkward shapes of work, each beside the same work cut up by hand, and forks that share passes."""

from __future__ import annotations

import torch
from pandas import DataFrame, concat
from torch import Tensor

import bridgelens as bl

from .race import Way, race
from .setup import Setup
from .stock import Copy

CHOICES, FEEDS, FORKS, TOKENS = 5000, 500, 6, 24
LONG, ROWS, SHORT = 800, 31, 10


def benchmark(setup: Setup) -> DataFrame:
    shapes = {
        f"one row of {LONG}, {ROWS} of {SHORT}": _ragged_rows,
        f"{CHOICES:,} choices": _choices,
        f"{FEEDS} small feeds": _feeds,
        f"{FORKS} linked forks": _forks,
    }
    return concat(
        {name: race(setup.model, *made(setup), {}, setup.repeats) for name, made in shapes.items()}
    )


def _ragged_rows(setup: Setup) -> tuple[Way, dict[str, Way]]:
    long, short = setup.ids(1, LONG).tolist(), setup.ids(ROWS, SHORT).tolist()

    def logits(*parts: list[list[int]]) -> Tensor:
        contexts = [bl.Context(setup.model) for _ in parts]
        for ctx, rows in zip(contexts, parts, strict=True):
            ctx.feed({"A": rows})
        return torch.cat([ctx.logits("A") for ctx in contexts])

    return lambda: logits(long + short), {"in two contexts": lambda: logits(long, short)}


def _choices(setup: Setup) -> tuple[Way, dict[str, Way]]:
    ctx, prompt, choices = bl.Context(setup.model), setup.ids(8), setup.ids(CHOICES, 2).tolist()
    ctx.feed({"A": prompt})

    def scores(step: int) -> Tensor:
        parts = (choices[first : first + step] for first in range(0, CHOICES, step))
        return torch.cat([ctx.score("A", prompt, part) for part in parts], dim=1)

    return lambda: scores(CHOICES), {"100 at a time": lambda: scores(100)}


def _feeds(setup: Setup) -> tuple[Way, dict[str, Way]]:
    inputs = setup.ids(FEEDS, 2).tolist()

    def ours() -> Tensor:
        ctx = bl.Context(setup.model)
        for ids in inputs:
            ctx.feed({"A": ids})
        return ctx.logits("A")

    def stock() -> Tensor:
        copy = Copy.empty(setup.stock, 1)
        for ids in inputs:
            copy = copy.read([ids])
        return copy.logits

    return ours, {"stock transformers": stock}


def _forks(setup: Setup) -> tuple[Way, dict[str, Way]]:
    ctx = bl.Context(setup.model)
    ctx.feed(dict(zip("AB", setup.ids(2, 4, 64), strict=True)))

    def tokens(count: int) -> Tensor:
        forks = [ctx.fork(bl.Graph(bl.Splice("B", "A", weight=1 + n))) for n in range(FORKS)]
        groups = (bl.together(*forks[first : first + count]) for first in range(0, FORKS, count))
        said = (group.generate("A", max_tokens=TOKENS, stop=False) for group in groups)
        return torch.tensor([each["A"].tokens for group in said for each in group])

    return lambda: tokens(FORKS), {"one after another": lambda: tokens(1)}
