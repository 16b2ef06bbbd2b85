"""A run is stopped at each of its writes in turn, and the same command must finish it."""

import errno
import itertools
import multiprocessing
import os
import signal
import sys
from pathlib import Path

import pandas as pd
import pytest

import bridgelens as bl
from bridgelens import experiments
from bridgelens.designs import Report

FILES = 12  # the manifest twice, five shards, the artifact's two, estimates, results and report
forks = pytest.mark.skipif(sys.platform != "linux", reason="needs fork and SIGKILL")


@pytest.fixture
def run(toy, monkeypatch):
    """The sample run, without the time that loading and drawing take."""
    model = bl.load("tiny-model", dtype="float32")
    monkeypatch.setattr(bl, "load", lambda *args, **options: model)
    monkeypatch.setattr(toy, "report", lambda *args: Report("Done.", pd.DataFrame()))
    return lambda out: experiments.run("toy.toml", out=out, progress=False)


def strike(patch, moment, blow):
    """Even moments fall when half of a file is written, and odd ones once it has its name."""
    clock, fsync, replace = itertools.count(), os.fsync, Path.replace

    def flushing(descriptor):
        if next(clock) == moment:
            os.ftruncate(descriptor, os.fstat(descriptor).st_size // 2)
            blow()
        fsync(descriptor)

    def renaming(*paths):
        replace(*paths)
        if next(clock) == moment:
            blow()

    patch.setattr(os, "fsync", flushing)
    patch.setattr(Path, "replace", renaming)


def forked(target):
    child = multiprocessing.get_context("fork").Process(target=target, daemon=True)
    child.start()
    return child


def assert_whole(folder):
    assert not list(folder.rglob("*.unfinished")) and not (folder / "discarded").exists()
    assert (folder / "report.html").read_text("utf-8").rstrip().endswith("</html>")


@forks
def test_kill_9_at_any_write_loses_nothing(run, here, monkeypatch, assert_unbroken):
    run("warm")  # so that no child has to import anything
    for moment in range(2 * FILES + 1):

        def doomed(moment=moment):
            strike(monkeypatch, moment, lambda: os.kill(os.getpid(), signal.SIGKILL))
            run(f"out{moment}")

        child = forked(doomed)
        child.join()
        assert child.exitcode == (-signal.SIGKILL if moment < 2 * FILES else 0)
        kept = {shard: shard.stat().st_ino for shard in here.glob(f"out{moment}/trials/*.parquet")}
        run(f"out{moment}")
        assert kept == {shard: shard.stat().st_ino for shard in kept}
        assert_unbroken(f"out{moment}")
        assert_whole(here / f"out{moment}")


def full_disk():
    raise OSError(errno.ENOSPC, "No space left on device")


@pytest.mark.parametrize(
    ("blow", "status", "message"),
    [
        (full_disk, 1, "No space left on device"),
        (lambda: signal.raise_signal(signal.SIGINT), 130, "the same command resumes"),
    ],
    ids=["a full disk", "ctrl-c"],
)
def test_a_failure_in_any_write_gets_a_message_and_loses_nothing(
    blow, status, message, run, here, command, assert_unbroken
):
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # background jobs lack it
    for moment in range(0, 2 * FILES, 2):
        with pytest.MonkeyPatch.context() as patch:
            strike(patch, moment, blow)
            assert message in command("run", "toy.toml", "--out", f"out{moment}", status=status)
        run(f"out{moment}")
        assert_unbroken(f"out{moment}")
        assert_whole(here / f"out{moment}")
    signal.signal(signal.SIGINT, handler)


@forks
def test_two_runs_cannot_write_one_folder_and_a_dead_one_holds_no_lock(
    run, monkeypatch, command, snapshot, assert_unbroken
):
    writing = multiprocessing.get_context("fork").Event()

    def stuck():
        strike(monkeypatch, 14, lambda: (writing.set(), signal.pause()))
        run("out")

    child = forked(stuck)
    try:
        assert writing.wait(120)
        before = snapshot()
        refusal = command("run", "toy.toml", "--out", "out", status=1)
        assert "Another bridgelens is writing" in refusal
        assert snapshot() == before
    finally:
        child.kill()
        child.join()
    run("out")
    assert_unbroken()
