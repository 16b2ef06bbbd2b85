"""Two tokens fed to each agent in a ring of live links, by the number of agents."""

from __future__ import annotations

from functools import partial
from timeit import repeat

from pandas import DataFrame

import bridgelens as bl

from .setup import Setup

SIZES = (25, 100, 400)


def benchmark(setup: Setup) -> DataFrame:
    seconds = {}
    for size in SIZES:
        names, ctx = [f"agent {number}" for number in range(size)], bl.Context(setup.model)
        inputs = dict(zip(names, setup.ids(size, 2), strict=True))
        ctx.feed(inputs)
        pairs = zip(names, [*names[1:], names[0]], strict=True)
        ctx = ctx.fork(bl.Graph(*(bl.Splice(*pair, live_weight=1) for pair in pairs)))
        seconds[size] = min(repeat(partial(ctx.feed, inputs), number=1, repeat=setup.repeats))
    table = DataFrame({"seconds": seconds})
    each = table["seconds"] / table.index
    return table.assign(**{"ms a link": 1000 * each, "times the first": each / each.iloc[0]})
