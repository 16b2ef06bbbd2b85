"""A forecast of the paper's main sample, from one batch of each stage of `paper-main`."""

from __future__ import annotations

import time
from typing import Any

from pandas import DataFrame

from ..config.protocol import plan
from ..execution.memory import Meter
from .setup import Setup


def benchmark(setup: Setup, **settings: Any) -> DataFrame:
    """The paper's run took 203 minutes on an H100. Larger batches suit a GPU: raise `--rows`."""
    planned, model = plan("paper-main", settings), setup.model
    fitted: dict[str, Any] = {}
    found = {}
    for stage in planned.study.stages(planned.protocol.n, planned.protocol.seed):
        batch, meter = stage.items[: max(setup.rows, 4)], Meter(model)
        tokens, start = model.usage.tokens, time.perf_counter()
        with meter.watching():
            rows = DataFrame(stage.rows(model, batch, fitted))
        seconds = time.perf_counter() - start
        if stage.fit:
            fitted[stage.name] = stage.fit(rows, fitted)
        found[stage.name] = {
            "batch": len(batch),
            "tokens": model.usage.tokens - tokens,
            "seconds": seconds,
            "GB with the model": (meter.resting + meter.growth) / 1e9,
            "episodes": len(stage.items),
            "forecast minutes": seconds / 60 * len(stage.items) / len(batch),
        }
    table = DataFrame(found).T
    table.loc["whole sample", "forecast minutes"] = table["forecast minutes"].sum()
    return table
