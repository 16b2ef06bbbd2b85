"""Collecting an early layer of GPT-2, a sweep of probes, and generating under a monitor."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import torch
from nnsight import NNsight
from pandas import DataFrame, concat
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler
from torch import Tensor

import bridgelens as bl
from bridgelens import probes

from .race import race
from .setup import Setup

TEXTS, LENGTH, LAYER, BATCH = 512, 40, 1, 48
_SITE = f"blocks.{LAYER}.hook_resid_post"


def benchmark(setup: Setup) -> DataFrame:
    setup = setup.on_gpt2()
    ids = setup.ids(TEXTS, LENGTH)
    return concat(
        {
            "collect": _collect(setup, ids),
            "sweep": _sweep(setup, ids),
            "monitor": _monitor(setup, ids),
        }
    )


def _collect(setup: Setup, ids: Tensor) -> DataFrame:
    """The last token of each text. Both peers stop after the layer too."""
    model, bridge, envoy = setup.model, setup.model.bridge(), NNsight(replace(setup).stock)
    batches = ids.to(model.device).split(BATCH)

    def lens() -> Tensor:
        runs = (
            bridge.run_with_cache(x, names_filter=_SITE, stop_at_layer=LAYER + 1) for x in batches
        )
        return torch.cat([cache[_SITE][:, -1] for _, cache in runs])

    def traced() -> Tensor:
        found = []
        for batch in batches:
            with envoy.trace(batch, use_cache=False) as tracer:
                found.append(envoy.transformer.h[LAYER].output[:, -1].save())
                tracer.stop()
        return torch.cat(found)

    def ours() -> Tensor:
        return torch.from_numpy(probes.collect(model, ids.tolist(), _SITE)[_SITE])

    return race(model, ours, {"TransformerLens": lens, "nnsight": traced}, {}, setup.repeats)


def _sweep(setup: Setup, ids: Tensor) -> DataFrame:
    """Each token is an example, whose label says how common the token before it is.

    Both choose among three penalties and then fit three control tasks, at each of three layers.
    `difference` is between their test accuracies.
    """
    x = dict(probes.collect(setup.model, ids.tolist(), "blocks.1:4.hook_resid_post", at="tokens"))
    types, groups = ids.flatten().numpy(), np.arange(len(ids)).repeat(LENGTH)
    y = np.digitize(np.roll(types, 1), [2_000, 6_000, 12_000])
    split = probes.grouped_split(y, groups)

    def ours() -> Tensor:
        swept = probes.sweep(x, y, types=types, groups=groups, split=split, controls=3)
        return torch.tensor([result.accuracy for result in swept.results["logistic"].values()])

    def loop() -> Tensor:
        train, validation, test = (split == part for part in ("train", "validation", "test"))
        found = []
        for values in x.values():
            values = StandardScaler().fit(values[train]).transform(values)
            fits = [
                LogisticRegression(C=c, max_iter=1000).fit(values[train], y[train])
                for c in (0.1, 0.01, 0.001)
            ]
            best = max(fits, key=lambda fit: fit.score(values[validation], y[validation]))
            found.append(best.score(values[test], y[test]))
            for seed in range(3):
                labels = probes.control_task(y, types, seed=seed)
                best.fit(values[train], labels[train]).score(values[test], labels[test])
        return torch.tensor(found)

    return race(setup.model, ours, {}, {"scikit-learn": loop}, 1)


def _monitor(setup: Setup, ids: Tensor) -> DataFrame:
    model, start = setup.model, bl.Context(setup.model)
    x = probes.collect(model, ids[:16].tolist(), _SITE, pool="none")[_SITE]
    watch = bl.Graph(probes.monitor(probes.RollingProbe(epochs=1).fit(x, [0, 1] * 8), "A", _SITE))
    start.feed({"A": ids[: setup.rows]})

    def written(graph: bl.Graph) -> Tensor:
        return torch.tensor(start.fork(graph).generate("A", max_tokens=48, stop=[])["A"].tokens)

    return race(
        model,
        lambda: written(watch),
        {"no monitor": lambda: written(bl.Graph())},
        {},
        3 * setup.repeats,
    )
