"""Each probe and analysis on GPT-2, at two sizes, beside any match in scikit-learn or SciPy."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from io import BytesIO
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import scipy.stats
import torch
from pandas import DataFrame, concat
from sklearn.linear_model import LogisticRegression, Ridge, RidgeClassifier
from sklearn.neighbors import NearestCentroid
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch import Tensor

import bridgelens as bl
from bridgelens import probes, stats

from .race import race
from .setup import Setup

EXAMPLES, LENGTH = (200, 5000), 8
_SITE, _PATTERN = "blocks.1.hook_resid_post", "blocks.1.attn.hook_pattern"
Job = Callable[[], Any]


def benchmark(setup: Setup) -> DataFrame:
    """A probe's `difference` is between the two libraries' scores on held-out examples."""
    setup, tables = setup.on_gpt2(), {}
    with TemporaryDirectory() as scratch:
        for count in EXAMPLES:
            data = _Data(setup, count)
            for name, (ours, *others) in (data.compared() | data.alone(Path(scratch))).items():
                ways = {"peer": partial(_number, *others)} if others else {}
                tables[name, count] = race(
                    setup.model, partial(_number, ours), ways, {}, setup.repeats, False, math.inf
                )
    return concat(tables).sort_index(level=0, sort_remaining=False)


def _number(job: Job) -> Tensor:
    found = job()
    return torch.tensor([found if isinstance(found, float) else 0.0])


class _Data:
    """Short rows of random tokens. The label says how common a row's last token but one is."""

    def __init__(self, setup: Setup, count: int) -> None:
        self.model, self.ids = setup.model, setup.ids(count, LENGTH)
        self.activations = probes.collect(self.model, self.ids.tolist(), _SITE)
        self.x, self.y = self.activations[_SITE], (self.ids[:, -2] > self.ids.median()).numpy()

    def held_out(self, *steps: Any, x: Any = None) -> Job:
        x, cut = self.x if x is None else x, len(self.y) * 4 // 5
        probe = make_pipeline(*steps) if steps[1:] else steps[0]
        return lambda: float(probe.fit(x[:cut], self.y[:cut]).score(x[cut:], self.y[cut:]))

    def compared(self) -> dict[str, list[Job]]:
        fit, scaled = self.held_out, partial(self.held_out, StandardScaler())
        batches = math.ceil(len(self.y) * 4 / 5 / 256)
        mlp = {"batch_size": min(256, len(self.y) * 4 // 5), "learning_rate_init": 3e-3}
        epochs = max(10, math.ceil(500 / batches))
        # Both networks train for the same steps. Stopping early is how to avoid sklearn's warning.
        network = MLPClassifier(256, max_iter=2 * epochs, n_iter_no_change=epochs, tol=1e9, **mlp)
        values = self.x[:, 0].astype(float)
        return {
            "logistic probe": [fit(probes.LogisticProbe()), scaled(LogisticRegression(C=0.1))],
            "ridge probe": [fit(probes.RidgeProbe()), scaled(RidgeClassifier(100))],
            "regression probe": [fit(probes.RegressionProbe(100)), scaled(Ridge(100))],
            "mean difference probe": [fit(probes.MeanDifferenceProbe()), fit(NearestCentroid())],
            "MLP probe": [fit(probes.MLPProbe()), scaled(network)],
            "bootstrap interval": [
                lambda: stats.mean(values, method="percentile", resamples=10_000).low,
                lambda: scipy.stats.bootstrap(
                    [values], np.mean, method="percentile"
                ).confidence_interval.low.item(),
            ],
        }

    def alone(self, scratch: Path) -> dict[str, list[Job]]:
        """The jobs that no peer offers. Those on a prompt get a token for every 50 examples."""
        model, x, y = self.model, self.x, self.y
        tokens = probes.collect(model, self.ids.tolist(), _SITE, pool="none")[_SITE]
        texts = [" ".join(f"word{token}" for token in row) for row in self.ids.tolist()]
        clean, corrupted = self.ids.flatten()[: len(y) // 50 * 2].view(2, 1, -1)
        pair = {"clean": clean, "corrupted": corrupted, "answers": [(100, 101)]}
        circuit = bl.edge_attribution(model, **pair, steps=1).head(len(y) // 50)
        ctx = bl.Context(model, bl.Graph(bl.Record("A", _PATTERN)))
        ctx.feed({"A": clean})
        probe, eraser = probes.LogisticProbe().fit(x, y), bl.Graph(probes.leace("A", _SITE, x, y))

        def stored(save: Callable[[Path], object], load: Callable[[Path], object]) -> Job:
            return lambda: (save(scratch / "file"), load(scratch / "file"))

        def drawn(draw: Any, *given: Any) -> Job:
            return lambda: draw(*given).savefig(BytesIO())

        jobs: dict[str, Job] = {
            "attention probe": self.held_out(probes.AttentionProbe(), x=tokens),
            "rolling probe": self.held_out(probes.RollingProbe(), x=tokens),
            "train": partial(probes.train, x, y),
            "transfer": partial(probes.transfer, x, y, np.arange(len(y)) % 2),
            "description_length": partial(probes.description_length, x, y),
            "text_baseline": partial(probes.text_baseline, texts, y),
            "near_copies": partial(probes.near_copies, texts[::2], texts[1::2]),
            "leace": partial(probes.leace, "A", _SITE, x, y),
            "erasure": partial(probes.erasure, model, self.activations, _SITE, y, randoms=2),
            "untrained": partial(probes.untrained, model),
            "saving and loading a probe": stored(partial(probes.save, probe), probes.load),
            "saving and loading a graph": stored(eraser.save, bl.Graph.load),
            "faithfulness": partial(bl.faithfulness, model, edges=circuit, **pair),
            "attention_map": drawn(bl.attention_map, ctx, "A", _PATTERN),
            "heat_map": drawn(bl.heat_map, DataFrame(x[:12, : len(y) // 50])),
            "circuit_map": drawn(bl.circuit_map, circuit),
            "token_map": partial(bl.token_map, texts, x[:, 0]),
        }
        return {name: [job] for name, job in jobs.items()}
