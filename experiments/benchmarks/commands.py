"""Each command in a new process, and the same job as a Python call in a process that is warm."""

from __future__ import annotations

import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import chdir
from functools import partial
from itertools import chain, product
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from pandas import DataFrame, read_csv

import bridgelens as bl
from bridgelens import experiments

from .setup import Setup

TEXTS, EPISODES, SAMPLES = (100, 2000), (4, 16), (2000,)
STEPS, PASSAGE_WORDS = (2, 20), (5000, 20_000)
STUDIES = ["channels", "localize", "repair", "predictions", "rusi-quick"]
STUDIES += ["cue-mediation-quick", "conflict-patching-quick"]
WORDS = "red old small cold green new large warm house tree river road stone bird door field"
_PROBING: dict[str, Any] = {"probes": "logistic", "baselines": False, "erase": 0}
_COLUMNS = ("command", "Python call", "transformers and scikit-learn")
TRAINED = ("mark --no-audit", "fuser --no-audit", "organism faithful")
BREACHED = 3
"""The exit status of a run that missed a threshold."""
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


Job = tuple[str, list[Any], *tuple[Callable[[], object], ...]]
"""A name, the command's arguments, and then any Python call and any peer that do the same."""


def benchmark(setup: Setup) -> DataFrame:
    """Every call loads its model. The script draws other splits, so only times are compared."""
    gpt2, chat, found = setup.on_gpt2(f" {WORDS}"), setup.on_disk(), {}
    with TemporaryDirectory() as scratch, chdir(scratch):
        for name, command, *others in chain(_probing(gpt2), _studies(chat), _training(chat)):
            ways: list[Any] = [partial(_python, _MAIN, *command), *others]
            found[name] = dict(zip(_COLUMNS, map(_seconds, ways), strict=False))
    return DataFrame(found).T


def _options(setup: Setup) -> tuple[dict[str, Any], list[str]]:
    """The model, as keyword arguments and as flags."""
    how = {"model": setup.name, "dtype": setup.dtype, "device": setup.device}
    return how, [f"--{name}={value}" for name, value in how.items()]


def _probing(setup: Setup) -> Iterator[Job]:
    how, flags = _options(setup)
    for count in TEXTS:
        file, out = _labelled_texts(count), f"probe-{count}"
        yield (
            f"probe, {count} texts",
            [
                "probe",
                file,
                f"--out={out}",
                "--probe=logistic",
                "--no-baselines",
                "--erase=0",
                *flags,
            ],
            partial(experiments.probe, file, out=f"{out}b", **_PROBING, **how),
            partial(_python, _PEER, file, *how.values()),
        )
        yield (
            f"apply, {count} texts",
            ["apply", out, file, f"--out={out}.csv", flags[-1]],
            partial(experiments.apply_probe, out, file, device=setup.device),
        )


def _studies(setup: Setup) -> Iterator[Job]:
    how, flags = _options(setup)

    def run(protocol: str, n: int, out: str) -> Job:
        command = ["run", protocol, f"--n={n}", f"--out={out}", *flags]
        call = partial(experiments.run, protocol, n=n, out=f"{out}b", **how)
        return f"run {protocol}, {n} episodes", command, call

    def check() -> object:
        return bl.check(bl.load(setup.name, dtype=how["dtype"], device=setup.device))

    yield "list", ["list"]
    yield "show", ["show", "ownership"]
    yield "freeze", ["freeze", "paper-main"]
    yield "check", ["check", setup.name, *flags[1:]], check
    for n in EPISODES:
        yield run("ownership", n, out := f"run-{n}")
        yield f"report, {n} episodes", ["report", out], experiments.Run(out).recompute
        ready = [f"--n={n}", f"--out=pilot-{n}", f"--write={n}.toml"]
        yield f"pilot ownership, {n} episodes", ["pilot", "ownership", *ready, *flags]
    yield "compare", ["compare", out, f"{out}b"], partial(experiments.compare, out, f"{out}b")
    for protocol in ("paper-dose", *STUDIES):
        yield run(protocol, EPISODES[0], protocol)
    yield "labels export", ["labels", "export", "paper-dose"]
    read_csv("blinded.csv").fillna(0).to_csv("labelled.csv", index=False, float_format="%d")
    yield "labels import", ["labels", "import", "paper-dose", "labelled.csv"]
    for samples in SAMPLES:
        yield f"calibrate, {samples} samples", ["calibrate", f"--samples={samples}"]


def _training(setup: Setup) -> Iterator[Job]:
    flags = _options(setup)[1]
    for steps, kind in product(STEPS, TRAINED):
        given = [*kind.split(), f"--steps={steps}", f"--out={kind.split()[0]}-{steps}"]
        yield f"train {kind}, {steps} steps", ["train", *given, *flags]
    for count in PASSAGE_WORDS:
        Path("text").write_text(" ".join(np.random.default_rng(0).choice(WORDS.split(), count)))
        given = [f"--sender={setup.name}", "--texts=text", f"--out=translator-{count}"]
        yield f"train translator, {count} words", ["train", "translator", *given, *flags]


def _labelled_texts(count: int) -> str:
    """Twelve random words each. The label depends on the last but one."""
    words = np.random.default_rng(0).choice(WORDS.split(), (count, 12))
    labels = np.isin(words[:, -2], WORDS.split()[::2])
    table = DataFrame({"text": ["A " + " ".join(row) for row in words], "label": labels})
    table.to_csv(file := f"{count}.csv", index=False)
    return file


def _python(code: str, *arguments: Any) -> None:
    command = [sys.executable, "-c", code, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode not in (0, BREACHED):  # So small a run may well miss a gate.
        raise bl.BridgelensError(f"A timed command failed: {done.stderr[-500:]}")


def _seconds(way: Callable[[], object]) -> float:
    start = time.perf_counter()
    way()
    return time.perf_counter() - start
