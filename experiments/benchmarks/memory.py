"""The peak memory, in MB, of a new process that collects two layers of GPT-2 into a folder."""

from __future__ import annotations

from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from pandas import DataFrame

from bridgelens import probes

from ..execution.memory import Meter
from .setup import Setup

TEXTS, LENGTHS = (500, 5000), (8, 80)


def benchmark(setup: Setup) -> DataFrame:
    """The texts vary in length, as real ones do, so that the batches vary in shape."""
    setup = setup.on_gpt2()
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        found = {
            (at, count): pool.submit(collected, setup, count, how).result()
            for at, how in {"last token": -1, "every token": "tokens"}.items()
            for count in TEXTS
        }
    return DataFrame(found).T


def collected(setup: Setup, count: int, at: Any) -> dict[str, float]:
    lengths = np.random.default_rng(0).integers(*LENGTHS, count)
    rows = zip(setup.ids(count, LENGTHS[1]), lengths, strict=True)
    texts, meter = [ids[:length].tolist() for ids, length in rows], Meter(setup.model)
    with TemporaryDirectory() as folder, meter.watching():
        found = probes.collect(setup.model, texts, "blocks.:2.hook_resid_post", at=at, out=folder)
    stored = len(found) * len(found.examples) * setup.model.width * 4
    return {"peak": (meter.resting + meter.growth) / 1e6, "activations": stored / 1e6}
