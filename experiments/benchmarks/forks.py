"""What a fork under a new link costs, by the tokens in each of two memories."""

from __future__ import annotations

from functools import partial
from timeit import repeat

from pandas import DataFrame

import bridgelens as bl

from .setup import LINK, Setup

LENGTHS, FORKS = (10, 100, 1000), 1000


def benchmark(setup: Setup) -> DataFrame:
    cost = {}
    for length in LENGTHS:
        ctx = bl.Context(setup.model)
        ctx.feed(dict(zip("AB", setup.ids(2, length), strict=True)))
        seconds = repeat(partial(ctx.fork, LINK), number=FORKS, repeat=5 * setup.repeats)
        cost[length] = min(seconds) / FORKS * 1e6
    return DataFrame({"microseconds": cost})
