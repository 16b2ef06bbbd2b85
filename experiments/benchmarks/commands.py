"""Each command in a new process, and the same job as a Python call in a process that is warm."""

from __future__ import annotations

import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from pandas import DataFrame

import bridgelens as bl
from bridgelens import experiments

from .setup import RANDOM, Setup

TEXTS, EPISODES = (100, 2000), (2, 16)
WORDS = "red old small cold green new large warm house tree river road stone bird door field"
_PROBING: dict[str, Any] = {"probes": "logistic", "baselines": False, "erase": 0}
_MAIN = "from bridgelens.experiments.cli.app import main; main()"

_PEER = """
import sys, numpy as np, pandas as pd, torch
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler
from transformers import AutoModel, AutoTokenizer
file, name, dtype, device = sys.argv[1:]
data, tokenizer = pd.read_csv(file), AutoTokenizer.from_pretrained(name)
model = AutoModel.from_pretrained(name, dtype=dtype).to(device).requires_grad_(False)
ids = torch.tensor(tokenizer(list(data["text"]))["input_ids"], device=device)
runs = (model(x, use_cache=False, output_hidden_states=True) for x in ids.split(64))
layers = torch.cat([torch.stack([x[:, -1] for x in run.hidden_states]) for run in runs], 1)
y, rng = data["label"].to_numpy(), np.random.default_rng(0)
train, validation, test = np.split(rng.permutation(len(y)), [len(y) * 3 // 5, len(y) * 4 // 5])
for x in layers.float().cpu().numpy():
    x = StandardScaler().fit(x[train]).transform(x)
    fits = [LogisticRegression(C=c).fit(x[train], y[train]) for c in (0.1, 0.01, 0.001)]
    best = max(fits, key=lambda fit: fit.score(x[validation], y[validation]))
    print(best.score(x[test], y[test]))
    for control in (rng.permutation(y) for _ in range(3)):
        print(best.fit(x[train], control[train]).score(x[test], control[test]))
"""
"""Probes every layer beside three control tasks, with no intervals, checks or report."""


def benchmark(setup: Setup) -> DataFrame:
    """Every call loads its model. The script draws other splits, so only times are compared."""
    gpt2 = setup.on_gpt2(f" {WORDS}")
    chat = gpt2 if setup.name == RANDOM else setup
    how: dict[str, Any] = {"dtype": str(setup.dtype), "device": setup.device}
    flags = [f"--{name}={value}" for name, value in how.items()]
    found: dict[str, dict[str, float]] = {}

    def job(name: str, command: list[Any], call: Callable[[], object], *peer: Any) -> None:
        ways: dict[str, Any] = {"command": partial(_python, _MAIN, *command), "Python call": call}
        if peer:
            ways["transformers and scikit-learn"] = partial(_python, *peer)
        found[name] = {kind: _seconds(way) for kind, way in ways.items()}

    with TemporaryDirectory() as scratch:
        job("check", ["check", chat.name, *flags], lambda: bl.check(bl.load(chat.name, **how)))
        for count in TEXTS:
            file, out = _labelled_texts(Path(scratch), count), f"{scratch}/probe-{count}"
            quick = "--probe=logistic", "--no-baselines", "--erase=0"
            job(
                f"probe, {count} texts",
                ["probe", file, f"--model={gpt2.name}", f"--out={out}", *quick, *flags],
                partial(experiments.probe, file, model=gpt2.name, out=f"{out}b", **_PROBING, **how),
                *(_PEER, file, gpt2.name, *how.values()),
            )
            job(
                f"apply, {count} texts",
                ["apply", out, file, f"--out={out}.csv", f"--device={setup.device}"],
                partial(experiments.apply_probe, out, file, device=setup.device),
            )
        for n in EPISODES:
            out = f"{scratch}/run-{n}"
            job(
                f"run ownership, {n} episodes",
                ["run", "ownership", f"--model={chat.name}", f"--n={n}", f"--out={out}", *flags],
                partial(experiments.run, "ownership", model=chat.name, n=n, out=f"{out}b", **how),
            )
            job(f"report, {n} episodes", ["report", out], experiments.Run(out).recompute)
        both = [out, f"{out}b"]
        job("compare", ["compare", *both, f"--out={out}.html"], partial(experiments.compare, *both))
    found["list"] = {"command": _seconds(partial(_python, _MAIN, "list"))}
    return DataFrame(found).T


def _labelled_texts(folder: Path, count: int) -> Path:
    """Twelve random words each. The label depends on the last but one."""
    words = np.random.default_rng(0).choice(WORDS.split(), (count, 12))
    labels = np.isin(words[:, -2], WORDS.split()[::2])
    table = DataFrame({"text": ["A " + " ".join(row) for row in words], "label": labels})
    table.to_csv(file := folder / f"{count}.csv", index=False)
    return file


def _python(code: str, *arguments: Any) -> None:
    command = [sys.executable, "-c", code, *map(str, arguments)]
    if (done := subprocess.run(command, capture_output=True, text=True)).returncode:
        raise bl.BridgelensError(f"A timed command failed: {done.stderr[-500:]}")


def _seconds(way: Callable[[], object]) -> float:
    start = time.perf_counter()
    way()
    return time.perf_counter() - start
