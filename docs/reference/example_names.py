"""The names that the examples in docstrings assume."""

import numpy as np
import pandas as pd
import torch

import bridgelens as bl
from bridgelens import designs, experiments, probes, stats

model = bl.load("openai-community/gpt2", dtype="float32", device="cpu")
site = "blocks.10.hook_resid_post"
fed = bl.Context(model)
fed.feed({"A": "Monday, Tuesday,"})

y = np.arange(200) % 2  # Labels, and made-up activations whose first coordinate shows them.
x = np.random.default_rng(0).normal(size=(200, 8))
x[:, 0] += 8 * y


class Counting(designs.MeasuredStudy):
    """A small study to run: how far does a model prefer the next number to the one after it?"""

    measures = (designs.Measure("lead", "the next number's lead", "nats"),)

    def stages(self, n, seed):
        return [designs.Stage("main", range(seed * n, seed * n + n), self.rows)]

    def rows(self, model, batch, artifacts):
        ctx = bl.Context(model)
        ctx.feed({"A": [f"{k}, {k + 1}, {k + 2}" for k in batch]})
        scores = ctx.score("A", ",", [[f" {k + 3}", f" {k + 4}"] for k in batch]).tolist()
        return [{"episode": k, "lead": a - b} for k, (a, b) in zip(batch, scores, strict=True)]
