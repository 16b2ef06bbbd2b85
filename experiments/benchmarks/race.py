"""Times several ways to the same result, after checking that it is the same."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping

import torch
from pandas import DataFrame
from torch import Tensor

Way = Callable[[], Tensor]


def race(ways: Mapping[str, Way], slow: Mapping[str, Way], repeats: int) -> DataFrame:
    """The first way is ours. The ways take turns, `repeats` times; `slow` ones twice at most.

    Each one's fastest time counts, since other work on the machine can only add to it.
    """
    seconds: dict[str, list[float]] = {name: [] for name in (*ways, *slow)}
    results = {}
    with torch.no_grad():
        next(iter(ways.values()))()  # Warms up what all of them share.
        for name, way in [*list(ways.items()) * repeats, *list(slow.items()) * min(repeats, 2)]:
            start = time.perf_counter()
            results[name] = way().cpu().float()
            seconds[name].append(time.perf_counter() - start)
    ours = next(iter(ways))
    table = DataFrame(
        {
            "seconds": {name: min(times) for name, times in seconds.items()},
            "difference": {n: float((r - results[ours]).abs().max()) for n, r in results.items()},
        }
    )
    table.insert(1, "times ours", table["seconds"] / table["seconds"][ours])
    table.insert(2, "slowest", [max(times) for times in seconds.values()])
    return table
