"""How items are cut into batches, what happens when one fails, and the forecast of a run."""

import random
import re
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch

import bridgelens as bl
from bridgelens import experiments
from bridgelens.designs import Stage
from bridgelens.experiments.config import protocol
from bridgelens.experiments.execution import memory, scheduling
from bridgelens.experiments.execution.pool import Died, Pool
from bridgelens.experiments.execution.resources import Resources
from bridgelens.experiments.execution.sizing import Sizer, sizers
from bridgelens.experiments.execution.worker import BatchResult, Placement, Worker
from bridgelens.experiments.workflows.forecasting import predict

RUN = ("run", "toy.toml", "--out", "out")
MB, GB = 10**6, 10**9


def forecast(**options):
    return predict(protocol.plan("toy.toml", **options), Resources()).set_index("stage")


@pytest.fixture
def hungry(toy, monkeypatch):
    """Adds a stage of 40 items that take 40 MB each. Gives the sizes of its batches."""
    sizes, held, stages = [], [], toy.stages

    def rows(model, batch, artifacts):
        sizes.append(len(batch))
        held.clear()
        held.append(np.ones(40 * MB * len(batch), np.uint8))
        return [{"item": item} for item in batch]

    extra = Stage("hungry", range(40), rows, batch_size=6)
    monkeypatch.setattr(toy, "stages", lambda *args: held.clear() or [*stages(*args), extra])
    return sizes


@pytest.mark.parametrize(
    ("in_file", "flags", "size"),
    [
        ("", [], 6),
        ("", ["--memory", "20MB"], 1),
        ("batch_size = 5", ["--memory", "140MB"], 3),
        ("", ["--batch-size", 4], 4),
    ],
)
def test_batches_fit_the_budget_unless_their_size_is_given(
    in_file, flags, size, hungry, here, command
):
    (here / "toy.toml").write_text(f"{in_file}\n{(here / 'toy.toml').read_text()}")
    command(*RUN, *flags)
    assert set(hungry[1:-1]) == {size}
    assert experiments.Run("out").trials["hungry"]["item"].tolist() == list(range(40))


def test_a_gpu_is_filled_and_workers_on_one_cpu_share_its_memory():
    cpu = Placement(None, "float32", "", "", {}, {}, None, "host", "cpu", 10 * GB, 1000)
    stage = Stage("main", range(10_000), list, batch_size=16)

    def sizes(setups, seconds_an_item=0.01, left=10_000):
        sizer, found = sizers(stage, left, setups, None, None)[0], []
        for _ in range(5):
            found.append(sizer.size)
            sizer.record_batch(sizer.size, 20 * MB * sizer.size, seconds_an_item * sizer.size)
        return found

    gpu = replace(cpu, device="cuda:0")
    assert sizes([gpu, gpu]) == [16, 64, 256, 400, 400]
    assert sizes([gpu], seconds_an_item=1) == [16, 64, 120, 120, 120]
    assert sizes([gpu, gpu], left=20) == [10] * 5
    assert sizes([cpu] * 40)[-1] == 10
    assert sizes([replace(cpu, host=str(i)) for i in range(40)]) == [16] * 5
    assert sizes([replace(cpu, token_bytes=MB)])[:3] == [1, 4, 16]


@pytest.mark.parametrize(
    ("line", "folder", "limit", "stat"),
    [
        ("0::/job/step", "job", "memory.max", "anon"),
        ("4:memory:/job/step", "memory/job", "memory.limit_in_bytes", "total_rss"),
    ],
)
def test_a_limit_on_the_job_counts_and_cached_files_do_not(line, folder, limit, stat, tmp_path):
    (tmp_path / folder / "step").mkdir(parents=True)
    (tmp_path / "listing").write_text(f"{line}\n")
    for level, allowed in ((tmp_path / folder, "1000"), (tmp_path / folder / "step", "max")):
        (level / limit).write_text(f"{allowed}\n")
        (level / "memory.stat").write_text(f"file 600\n{stat} 300\n")
    assert list(memory._room_in_cgroups(tmp_path / "listing", tmp_path)) == [700]


def test_memory_is_measured_on_every_gpu_of_a_split_model(toy, monkeypatch):
    """The second GPU has the least room, and a batch grows most there."""
    first, second = torch.device("cuda:0"), torch.device("cuda:1")
    used, free, peak = {first: 6 * GB, second: 9 * GB}, {first: 4 * GB, second: 1 * GB}, {}
    monkeypatch.setattr(torch.cuda, "memory_allocated", used.get)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda gpu: (free[gpu], 10 * GB))
    monkeypatch.setattr(torch.cuda, "max_memory_allocated", peak.get)
    monkeypatch.setattr(torch.cuda, "reset_peak_memory_stats", lambda d: peak.update({d: used[d]}))

    def rows(model, batch, artifacts):
        peak[first] += 100 * MB
        peak[second] += 700 * MB
        return []

    model = bl.load("tiny-model", dtype="float32")
    weights = [SimpleNamespace(device=gpu, is_meta=False) for gpu in used]
    with monkeypatch.context() as split:
        split.setattr(bl.Model, "device", first)
        split.setattr(model.module, "parameters", lambda: weights)
        worker = Worker(toy(), [Stage("main", [0], rows)], model)
    batch = worker.batch(0, range(1), {})
    assert (batch.resting_bytes, batch.peak_bytes) == (9 * GB, 700 * MB)
    assert worker.setup().free_bytes == 1 * GB


def cuda_is_full():
    raise torch.OutOfMemoryError


@pytest.mark.parametrize(
    "overflow", [lambda: torch.empty(2**60, dtype=torch.uint8), lambda: bytes(2**60), cuda_is_full]
)
def test_a_batch_is_halved_until_it_fits(overflow, toy, command, monkeypatch, assert_unbroken):
    sizes, measure = [], toy.measure

    def cramped(self, model, batch, artifacts):
        sizes.append(len(batch))
        return overflow() if len(batch) > 2 else measure(self, model, batch, artifacts)

    monkeypatch.setattr(toy, "measure", cramped)
    assert "Memory ran out on a batch of 6" in command(*RUN, "--batch-size", 8)
    assert sizes == [6, 3, 1, 1, 1, 1, 1, 1]
    assert forecast(batch_size=8)["batch_size"].tolist() == [3, 2]
    assert_unbroken()


def test_an_item_that_cannot_fit_stops_the_run_as_does_any_other_error(toy, command, monkeypatch):
    monkeypatch.setattr(toy, "measure", lambda *args: cuda_is_full())
    assert "on a single item" in command(*RUN, status=1)
    assert "calibration: 3 of 3 items" in command("report", "out", status=1)
    monkeypatch.setattr(toy, "measure", lambda *args: torch.ones(2) @ torch.ones(3))
    with pytest.raises(RuntimeError, match="size"):
        command(*RUN)


class Unreliable(Pool):
    """Three workers that finish in any order, with whatever `fate` gives their batch."""

    def __init__(self, fate, seed=0):
        self.fate, self.random, self.busy = fate, random.Random(seed), {}

    def idle(self):
        return [worker for worker in range(3) if worker not in self.busy]

    def submit(self, worker, stage, picked, artifacts):
        self.busy[worker] = picked

    def wait(self):
        worker = self.random.choice(list(self.busy))
        return {worker: self.fate(self.busy.pop(worker), self.random)}

    def under_way(self):
        return 0

    def done(self, gaps):
        sized = [Sizer(8, 8) for _ in range(3)]
        found = scheduling.batches(self, 0, "main", gaps, sized, {})
        return sorted(item for span, _ in found for item in span)


def test_each_item_is_done_once_whatever_fails_and_in_whatever_order():
    good, gaps = BatchResult(b"", 0, 0, 0, 0), [range(5), range(9, 70), range(71, 72)]

    def fate(span, rng):
        return rng.choice([good, good, Died(""), None]) if len(span) > 1 else good

    for seed in range(20):
        assert Unreliable(fate, seed).done(gaps) == [item for gap in gaps for item in gap]
    with pytest.raises(bl.BridgelensError, match=r"dying on item 30 .* a fault"):
        Unreliable(lambda span, _: Died("a fault") if 30 in span else good).done(gaps)


def test_a_forecast_matches_the_run_and_writes_nothing(hungry, command, snapshot):
    before, model = snapshot(), bl.load("tiny-model", dtype="float32")
    printed = command(*RUN, "--n", 60, "--dry-run")
    told = forecast(n=60)
    assert snapshot() == before
    assert re.search(rf"in all +103 +{told['tokens'].sum():,} +[\d.]+ GB +0:", printed)
    assert told["batch_size"].tolist() == [2, 2, 6]
    grown = told["memory"]["hungry"] - told["memory"]["main"]
    assert grown == pytest.approx(6 * 40 * MB, rel=0.2)

    start = model.usage.tokens
    experiments.run("toy.toml", model=model, n=60)
    assert told["tokens"].sum() == pytest.approx(model.usage.tokens - start, rel=0.15)


@pytest.mark.parametrize(("selects", "fitted"), [(False, [4, 8, 16]), (True, [50])])
def test_a_forecast_runs_as_many_items_as_a_fit_needs(selects, fitted, toy, monkeypatch):
    seen, stages, fit = [], toy.stages, toy.fit

    def demanding(self, rows, artifacts):
        seen.append(len(rows))
        return fit(self, rows if len(rows) > 10 else pd.DataFrame(), artifacts)

    def larger(*args):
        calibration, main = stages(*args)
        return [replace(calibration, items=range(50), selects=selects), main]

    monkeypatch.setattr(toy, "fit", demanding)
    monkeypatch.setattr(toy, "stages", larger)
    assert forecast()["items"].tolist() == [50, 6]
    assert seen == fitted


@pytest.mark.parametrize(
    "flag", [("--memory", "8"), ("--memory", "lots"), ("--workers", 0), ("--ray", " ")]
)
def test_bad_resources_are_refused_at_once(flag, here, command):
    assert f"Error: {flag[0]} " in command(*RUN, *flag, status=1)
