"""A residual patching sweep of GPT-2 on one pair of indirect-object prompts."""

from __future__ import annotations

from contextlib import redirect_stderr
from dataclasses import replace
from io import StringIO
from itertools import chain
from typing import Any

import torch
from nnsight import NNsight
from pandas import DataFrame, concat
from torch import Tensor
from transformer_lens import patching

import bridgelens as bl

from .race import race
from .setup import Setup

PAIRS = {
    "usual pair": [
        "<|endoftext|>When John and Mary went to the shops, John gave the bag to",
        "<|endoftext|>When John and Mary went to the shops, Mary gave the bag to",
    ],
    "no shared prefix": [
        "John and Mary went to the shops one day, and John gave a bag to",
        "Mary and John went to the shops one day, and Mary gave a bag to",
    ],
}


def benchmark(setup: Setup) -> DataFrame:
    setup = setup.on_gpt2(*chain(*PAIRS.values()))
    model, envoy = setup.model, NNsight(replace(setup).stock)  # Wrapping changes a model for good.
    right, wrong = model.encode(" Mary John")
    bridge = model.bridge()

    def difference(logits: Tensor) -> Any:
        return (logits[:, -1, right] - logits[:, -1, wrong]).float()

    def restored(patched: Tensor, high: Tensor, low: Tensor) -> Tensor:
        return (patched - low) / (high - low)

    def sweeping(prompts: list[str]) -> DataFrame:
        both = torch.tensor(list(map(model.encode, prompts)), device=model.device)
        (clean, corrupted), length = both.split(1), both.shape[1]

        def ours() -> Tensor:
            grid = bl.sweep(model, clean, corrupted, "resid_pre", answers=[(right, wrong)])
            return torch.tensor(grid.to_numpy())

        def lens() -> Tensor:
            logits, cache = bridge.run_with_cache(clean)
            with redirect_stderr(StringIO()):  # It draws a progress bar.
                grid = patching.get_act_patch_resid_pre(
                    bridge, corrupted, cache, lambda x: difference(x)[0]
                )
            return restored(grid, difference(logits), difference(bridge(corrupted)))

        def batched() -> Tensor:
            """One trace a layer, with a row for each position."""
            states, grid, at = [], [], torch.arange(length)
            with envoy.trace(both, logits_to_keep=1, use_cache=False):
                for block in envoy.transformer.h:
                    states.append(block.input[0].save())
                ends = difference(envoy.output.logits).save()
            for block, state in zip(envoy.transformer.h, states, strict=True):
                with envoy.trace(corrupted.repeat(length, 1), logits_to_keep=1, use_cache=False):
                    block.input[at, at] = state
                    grid.append(difference(envoy.output.logits).save())
            return restored(torch.stack(grid), *ends)

        peers, slow = {"nnsight, batched by hand": batched}, {"TransformerLens patching": lens}
        return race(model, ours, peers, slow, setup.repeats)

    return concat({name: sweeping(prompts) for name, prompts in PAIRS.items()})
