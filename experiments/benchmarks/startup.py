"""A whole script in a new process: import, load the model, and read one layer on one prompt."""

from __future__ import annotations

import subprocess
import sys
from functools import partial

import torch
from pandas import DataFrame
from torch import Tensor

from .race import race
from .setup import Setup

_SCRIPTS = {
    "bridgelens": """
import bridgelens as bl
model = bl.load(name, dtype=dtype, device=device)
x = bl.Context(model).read("A", ids, site)[site]
""",
    "stock transformers": """
from transformers import AutoModelForCausalLM, AutoTokenizer
AutoTokenizer.from_pretrained(name)
model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype).to(device)
x = model(ids.to(device), output_hidden_states=True).hidden_states[1]
""",
    "TransformerLens": """
from transformer_lens.model_bridge import TransformerBridge
model = TransformerBridge.boot_transformers(name, dtype=getattr(torch, dtype), device=device)
x = model.run_with_cache(ids.to(device), names_filter=site)[1][site]
""",
}
_BEFORE = """
import sys, torch
name, dtype, device = sys.argv[1:]
ids, site = torch.arange(100, 116)[None], "blocks.0.hook_resid_post"
"""


def benchmark(setup: Setup) -> DataFrame:
    """The model has been downloaded. The other processes' memory is not measured."""
    setup = setup.on_disk()

    def run(script: str) -> Tensor:
        code = f"{_BEFORE}{script}print(float(x[0, -1, 0].detach()))"
        command = [sys.executable, "-c", code, setup.name, setup.dtype, setup.device]
        printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        return torch.tensor([float(printed.split()[-1])])

    ways = {name: partial(run, script) for name, script in _SCRIPTS.items()}
    return race(setup.model, ways.pop("bridgelens"), ways, {}, setup.repeats).drop(columns="MB")
