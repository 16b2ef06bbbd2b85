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
