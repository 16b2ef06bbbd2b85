"""A residual patching sweep of GPT-2 on one pair of indirect-object prompts."""

from __future__ import annotations

from typing import Any

import torch
from nnsight import NNsight
from pandas import DataFrame
from torch import Tensor
from transformer_lens import patching
from transformers import AutoModelForCausalLM, AutoTokenizer

import bridgelens as bl

from .race import race

MODEL = "openai-community/gpt2"
PROMPT = "<|endoftext|>When John and Mary went to the shops, {} gave the bag to"


def benchmark(dtype: torch.dtype, device: str, repeats: int) -> DataFrame:
    stock, wrapped = (
        AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype).to(device) for _ in range(2)
    )
    model = bl.load(stock, tokenizer=AutoTokenizer.from_pretrained(MODEL))
    clean, corrupted = (
        torch.tensor([model.encode(PROMPT.format(name))], device=device)
        for name in ("John", "Mary")
    )
    right, wrong = model.encode(" Mary John")
    length = clean.shape[1]
    bridge, envoy = model.bridge(), NNsight(wrapped)

    def difference(logits: Tensor) -> Any:
        return (logits[:, -1, right] - logits[:, -1, wrong]).float()

    def restored(patched: Tensor, high: Tensor, low: Tensor) -> Tensor:
        return (patched - low) / (high - low)

    def ours() -> Tensor:
        grid = bl.sweep(model, clean, corrupted, "resid_pre", answers=[(right, wrong)])
        return torch.tensor(grid.to_numpy())

    def lens() -> Tensor:
        logits, cache = bridge.run_with_cache(clean)
        grid = patching.get_act_patch_resid_pre(
            bridge, corrupted, cache, lambda x: difference(x)[0]
        )
        return restored(grid, difference(logits), difference(bridge(corrupted)))

    def batched() -> Tensor:
        """One trace a layer, with a row for each position."""
        states, grid, at = [], [], torch.arange(length)
        with envoy.trace(torch.cat([clean, corrupted]), logits_to_keep=1, use_cache=False):
            for block in envoy.transformer.h:
                states.append(block.input[0].save())
            ends = difference(envoy.output.logits).save()
        for block, state in zip(envoy.transformer.h, states, strict=True):
            with envoy.trace(corrupted.repeat(length, 1), logits_to_keep=1, use_cache=False):
                block.input[at, at] = state
                grid.append(difference(envoy.output.logits).save())
        return restored(torch.stack(grid), *ends)

    return race(
        {"bridgelens": ours, "nnsight, batched by hand": batched},
        {"TransformerLens patching": lens},
        repeats,
    )
