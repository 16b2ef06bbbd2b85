"""What a run will cost, from a few of each stage's items. No run folder is read or written."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import pandas as pd

import bridgelens as bl
from bridgelens.designs import Artifact, Stage

from ..config.protocol import Plan
from ..execution import scheduling
from ..execution.pool import Died, Pool
from ..execution.resources import Resources
from ..execution.sizing import Sizer, sizers
from ..execution.starting import start_pool
from ..execution.worker import BatchResult
from ..store import rows
from ..store.manifest import outlines
from ..utils.console import inform, warn

SAMPLE = 4
COLUMNS = ("stage", "items", "batch_size", "tokens", "memory", "seconds")


def predict(plan: Plan, resources: Resources) -> pd.DataFrame:
    """A row for each stage. `memory` is the peak on any one device in bytes, with the model."""
    protocol = plan.protocol
    stages = plan.study.stages(protocol.n, protocol.seed)
    warn(*plan.study.cautions())
    artifacts: dict[str, Artifact] = {}
    found = []
    with start_pool(plan, stages, outlines(stages), resources, None, progress=True) as pool:
        for number, stage in enumerate(stages):
            inform(f"Sampling stage {stage.name}")
            count = len(stage.items)
            sizer = sizers(stage, count, pool.setups, protocol.batch_size, resources.budget)[0]
            sample = _Sample(pool, number, stage, artifacts, sizer)
            found.append({"stage": stage.name, "items": count} | sample.forecast())
            if stage.fit is not None and stage is not stages[-1]:
                artifacts[stage.name] = sample.artifact()
    return pd.DataFrame(found, columns=list(COLUMNS)).fillna(0)


@dataclass(frozen=True)
class _Cost:
    once: float
    per_batch: float
    per_item: float

    @classmethod
    def of(cls, cold: float, halves: Sequence[float], whole: float, items: int) -> _Cost:
        """From the same items in two batches and in one, so that unlike items do not mislead."""
        per_batch = min(max(sum(halves) - whole, 0), whole)
        return cls(max(cold - halves[0], 0), per_batch, (whole - per_batch) / items)

    def batch(self, items: int) -> float:
        return self.per_batch + self.per_item * items


class _Halved(Exception):
    """Memory ran out, and the batch size has been lowered."""


class _Sample:
    def __init__(
        self, pool: Pool, number: int, stage: Stage, artifacts: Mapping[str, Artifact], sizer: Sizer
    ) -> None:
        self._pool, self._number, self._stage = pool, number, stage
        self._artifacts, self._sizer = artifacts, sizer
        self._shards: dict[tuple[int, ...], bytes] = {}

    def forecast(self) -> dict[str, Any]:
        while True:
            with suppress(_Halved):
                return self._forecast()
            self._shards.clear()

    def _forecast(self) -> dict[str, Any]:
        count, sizer = len(self._stage.items), self._sizer
        if not count:
            return {}
        picked = _spread(count, min(SAMPLE, 2 * sizer.size))
        if self._stage.selects or len(picked) == count <= sizer.size:
            ran = [self._run(part, keep=True) for part in _chunks(range(count), sizer.size)]
            return {
                "batch_size": min(count, sizer.size),
                "tokens": sum(batch.tokens for batch in ran),
                "memory": max(batch.resting_bytes + batch.peak_bytes for batch in ran),
                "seconds": sum(batch.seconds for batch in ran),
            }

        parts = picked[::2], picked[1::2]
        cold = self._run(parts[0])
        halves = [self._run(part, keep=True) for part in parts]
        peak = max(half.peak_bytes for half in (cold, *halves))
        sizer.record_batch(len(parts[0]), peak, halves[0].seconds)
        joined = [self._run(picked)] if len(picked) <= sizer.size else halves
        tokens, seconds = (
            _Cost.of(
                getattr(cold, what),
                [getattr(half, what) for half in halves],
                sum(getattr(batch, what) for batch in joined),
                len(picked),
            )
            for what in ("tokens", "seconds")
        )
        largest = len(picked) if len(joined) == 1 else len(parts[0])
        item_bytes = max(peak, joined[0].peak_bytes) / largest

        sizes, left = [], count
        while left:
            sizes.append(size := min(left, sizer.size))
            sizer.record_batch(size, round(size * item_bytes), seconds.batch(size))
            left -= size
        workers = min(len(self._pool.setups), len(sizes))
        return {
            "batch_size": max(sizes),
            "tokens": round(tokens.once * workers + sum(map(tokens.batch, sizes))),
            "memory": round(cold.resting_bytes + max(sizes) * item_bytes),
            "seconds": seconds.once + sum(map(seconds.batch, sizes)) / workers,
        }

    def artifact(self) -> Artifact:
        """What the stage fits on the sample, which is doubled until the fit has enough."""
        stage, count = self._stage, len(self._stage.items)
        assert stage.fit is not None
        while True:
            done = {item for picked in self._shards for item in picked}
            try:
                shards = (self._shards[picked] for picked in sorted(self._shards))
                return stage.fit(rows.decode(stage.name, shards), dict(self._artifacts))
            except Exception:
                if len(done) == count:
                    raise
            rest = [item for item in range(count) if item not in done]
            with suppress(_Halved):
                for part in _chunks(rest[: len(done)], self._sizer.size):
                    self._run(part, keep=True)

    def _run(self, picked: Sequence[int], keep: bool = False) -> BatchResult:
        worker = self._pool.idle()[0]
        self._pool.submit(worker, self._number, list(picked), self._artifacts)
        batch = self._pool.wait()[worker]
        if isinstance(batch, Died):
            raise bl.BridgelensError(
                f"The worker died in stage {self._stage.name!r}. If memory is short, lower "
                f"--workers or --batch-size. Ray says: {batch.reason}"
            )
        if batch is None:
            self._sizer.halve(len(picked))
            raise _Halved if len(picked) > 1 else scheduling.too_large(self._stage.name)
        if keep:
            self._shards[tuple(picked)] = batch.parquet
        return batch


def _spread(count: int, wanted: int) -> list[int]:
    """Items from every part of a stage, at steps that no cycle of conditions falls in with."""
    taken = min(count, wanted)
    bounds = [count * i // taken for i in range(taken + 1)]
    return [bounds[i] + i % (bounds[i + 1] - bounds[i]) for i in range(taken)]


def _chunks(items: Sequence[int], size: int) -> Iterator[Sequence[int]]:
    return (items[i : i + size] for i in range(0, len(items), size))
