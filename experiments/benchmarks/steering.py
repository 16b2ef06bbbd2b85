"""Steered generation beside a hook on the stock model, and a grid of steering beside nnsight."""

from __future__ import annotations

from copy import deepcopy
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from pandas import DataFrame, concat
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM

import bridgelens as bl

from .race import race
from .setup import Setup

PROMPT, TOKENS, ROWS, GAINS, FEEDS = 16, 64, (1, 8, 64), (1.0, 2.0, 4.0), 50
COMPILED = ("tiny, feeds: 1",)
"""The jobs that are also run with `compile=True`, after a first run that compiles them."""
_TINY = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "vocab_size": 500}
HYBRID = {"hidden_size": 512, "intermediate_size": 1536, "num_hidden_layers": 12, "head_dim": 64}
"""A Qwen3.5 with random weights, in which three layers of four are recurrent."""


def benchmark(setup: Setup) -> DataFrame:
    """On the tiny model of 30 layers only the host's work counts, as it does on a GPU."""
    torch.manual_seed(0)
    config = AutoConfig.for_model("llama", num_hidden_layers=30, num_key_value_heads=2, **_TINY)
    tiny = bl.load(AutoModelForCausalLM.from_config(config).to(setup.model.device))
    jobs = {f"rows: {rows}": (setup.model, [setup.ids(rows, PROMPT)]) for rows in ROWS}
    for feeds in (1, FEEDS):
        jobs[f"tiny, feeds: {feeds}"] = tiny, [*(setup.ids(1, 4 * FEEDS) % 500).chunk(feeds, dim=1)]
    heads = {"linear_num_key_heads": 4, "linear_num_value_heads": 4, "num_attention_heads": 8}
    config = AutoConfig.for_model("qwen3_5_text", vocab_size=20_000, **heads, **HYBRID)
    hybrid = bl.load(AutoModelForCausalLM.from_config(config).to(setup.model.device))
    jobs |= {f"hybrid, rows: {rows}": (hybrid, [setup.ids(rows, PROMPT)]) for rows in ROWS[:2]}
    tables = {
        name: _generation(*job, setup.repeats, name in COMPILED) for name, job in jobs.items()
    }
    return concat(tables | {"hybrid, states": _states(setup, hybrid), "grid": _grid(setup)})


def _vector(model: bl.Model) -> Tensor:
    return torch.randn(model.width, generator=torch.manual_seed(0)).to(model.device, model.dtype)


@torch.no_grad()
def _generation(model: bl.Model, parts: Any, repeats: int, compiles: bool) -> DataFrame:
    """The prompt is read before the clock starts. `difference` is between token ids."""
    stock, layer, vector = model.module, model.n_layers // 2, _vector(model)
    start = bl.Context(model)
    for part in parts:
        start.feed({"A": part})
    prompt = torch.cat(list(parts), dim=1).to(model.device)
    read = stock(prompt, logits_to_keep=1)

    def ours(start: bl.Context) -> Tensor:
        ctx = start.fork(bl.Graph(bl.Steer("A", f"blocks.{layer}.hook_resid_pre", vector)))
        return torch.tensor(ctx.generate("A", max_tokens=TOKENS, stop=[])["A"].tokens)

    def hooked() -> Tensor:
        """A bare loop, which is faster than transformers' own `generate`."""
        block, output, tokens = stock.get_decoder().layers[layer], deepcopy(read), []
        with block.register_forward_pre_hook(lambda _, x: (x[0] + vector, *x[1:])):
            for _ in range(TOKENS):
                tokens.append(output.logits[:, -1:].argmax(dim=-1))
                output = stock(tokens[-1], past_key_values=output.past_key_values)
        return torch.cat(tokens, dim=1)

    peers = {"stock, with a hook": hooked}
    if compiles:
        fast = bl.Context(bl.load(stock, compile=True))
        fast.feed({"A": prompt})
        peers["bridgelens, compiled"] = partial(ours, fast)
        ours(fast)
    return race(model, partial(ours, start), peers, {}, repeats)


def _states(setup: Setup, model: bl.Model) -> DataFrame:
    """The next token is read after the recurrent layers have taken another prompt's states."""
    (own, other), stock = setup.ids(2, setup.rows, PROMPT).to(model.device), model.module

    def ours() -> Tensor:
        ctx = bl.Context(model)
        ctx.feed({"A": own, "B": other})
        return ctx.fork(bl.Graph(bl.PatchState("B", "A"))).logits("A", own[:, :1])

    def swapped() -> Tensor:
        cache, donor = (stock(ids, logits_to_keep=1).past_key_values for ids in (own, other))
        for layer, kind in enumerate(stock.config.layer_types):
            if kind == "linear_attention":
                cache.layers[layer] = donor.layers[layer]
        return stock(own[:, :1], past_key_values=cache).logits

    return race(model, ours, {"stock": swapped}, {}, setup.repeats)


def _grid(setup: Setup) -> DataFrame:
    """Every layer at three gains, on all tokens of the prompts."""
    from nnsight import NNsight

    model, envoy = setup.model, NNsight(replace(setup).stock)  # Wrapping changes a model for good.
    ids, vector = setup.ids(setup.rows, PROMPT).to(model.device), _vector(model)

    def steer(layer: int, gain: float) -> bl.Steer:
        return bl.Steer("A", f"blocks.{layer}.hook_resid_pre", vector, gain=gain)

    def measure(fork: bl.Context) -> Tensor:
        fork.feed({"A": ids})
        return fork.logits("A")[:, 100]

    def ours() -> Tensor:
        sweep = partial(bl.grid, bl.Context(model), steer, measure)
        return torch.tensor(sweep(layer=range(model.n_layers), gain=GAINS)["value"].tolist())

    def batched() -> Tensor:
        """One trace a layer, with a row for each gain and prompt."""
        gains, found = vector.new_tensor(GAINS).repeat_interleave(len(ids))[:, None, None], []
        for block in envoy.model.layers:
            with envoy.trace(ids.repeat(len(GAINS), 1), logits_to_keep=1, use_cache=False):
                block.input = block.input + gains * vector
                found.append(envoy.output.logits[:, -1, 100].save())
        return torch.cat(found)

    return race(model, ours, {"nnsight, batched by hand": batched}, {}, setup.repeats)
