"""Attribution patching of GPT-2's heads and edges, and path patching into its name movers."""

from __future__ import annotations

from collections import defaultdict
from functools import partial
from itertools import chain, product
from typing import Any

import torch
from pandas import DataFrame, concat
from torch import Tensor
from transformer_lens.tools.analysis import attribution_patching

import bridgelens as bl

from .race import race
from .setup import Setup

NAMES = [(" Mary", " John"), (" Tom", " James"), (" Dan", " Sid"), (" Martin", " Amy")]
MOVERS = {9: [6, 9], 10: [0]}
SENDERS = {"layer": range(9), "head": range(12)}
_PROMPT = "<|endoftext|>When{} and{} went to the shop,{} gave a bag to"
_Z, _RESULT, _QUERY = (
    "blocks.{}.attn.hook_z",
    "blocks.{}.attn.hook_result",
    "blocks.{}.hook_q_input",
)


def benchmark(setup: Setup) -> DataFrame:
    task = _CircuitTask(setup.on_gpt2(_PROMPT, *chain(*NAMES)).model)
    ways = {
        "attribution": (task.attribution, {"TransformerLens": task.lens_attribution}, {}),
        "edges": (task.edges, {}, {"TransformerLens": task.lens_edges}),
        "paths": (task.paths, {}, {"TransformerLens": task.lens_paths}),
    }
    return concat({name: race(task.model, *way, setup.repeats) for name, way in ways.items()})


class _CircuitTask:
    def __init__(self, model: bl.Model) -> None:
        self.model, self.bridge = model, model.bridge().requires_grad_(False)
        self.clean, self.corrupted = (
            torch.tensor(
                [model.encode(_PROMPT.format(*n, n[side])) for n in NAMES], device=model.device
            )
            for side in (1, 0)
        )
        self.answers = torch.tensor([model.encode(a + b) for a, b in NAMES], device=model.device)
        heads = torch.eye(model.n_heads, device=model.device)
        self.receivers = {layer: heads[chosen].sum(0)[:, None] for layer, chosen in MOVERS.items()}

    def difference(self, logits: Tensor) -> Tensor:
        return -logits.gather(1, self.answers).diff().float().mean()

    @torch.enable_grad()
    def attribution(self) -> Tensor:
        start, record = bl.Context(self.model), bl.Graph(bl.Record("A", _Z.format("*")))
        source, target = start.fork(record), start.fork(record, grad=True)
        source.feed({"A": self.clean})
        target.feed({"A": self.corrupted})
        self.difference(target.logits("A")).backward()
        new, old = source.cache("A"), target.cache("A")
        return torch.stack([((new[z] - old[z]) * old[z].grad).sum((0, 1, 3)) for z in old]).detach()

    def lens_attribution(self) -> Tensor:
        """With frozen weights, and no more in its caches than it needs."""
        sites = [_Z.format(layer) for layer in range(self.model.n_layers)]
        new, old = self.bridge.run_with_cache(self.clean, names_filter=sites)[1], []

        def keep(x: Tensor, hook: Any) -> Tensor:
            old.append(x.requires_grad_())
            return x

        with torch.enable_grad():
            logits = self.bridge.run_with_hooks(
                self.corrupted, fwd_hooks=[(s, keep) for s in sites]
            )
            gradients = torch.autograd.grad(self.difference(logits[:, -1]), old)
        parts = zip(sites, old, gradients, strict=True)
        return torch.stack([((new[s] - x) * gradient).sum((0, 1, 3)) for s, x, gradient in parts])

    def edges(self) -> Tensor:
        """The scores in order of size, since the two libraries name the edges differently."""
        answers = self.answers[0].tolist()
        table = bl.edge_attribution(
            self.model, self.clean, self.corrupted, answers=answers, steps=1
        )
        return torch.tensor(table["score"].tolist()).sort().values

    @torch.enable_grad()
    def lens_edges(self) -> Tensor:
        """It takes one metric for all prompts, and scores each position apart."""
        found, totals = (
            attribution_patching.attribution_patch(
                self.model.bridge().requires_grad_(True),
                self.clean,
                self.corrupted,
                lambda logits: -logits[0, -1, self.answers[0]].diff()[0],
                attribution_patching.EdgeAttributionConfig("edge"),
            ),
            defaultdict[Any, float](float),
        )
        self.bridge.requires_grad_(False)
        for ends, score in found.edge_scores.items():
            totals[*((end.kind, end.layer, end.head) for end in ends)] += score
        return torch.tensor([*totals.values()]).sort().values

    def paths(self) -> Tensor:
        start = bl.Context(self.model)
        start.feed({"A": self.clean[:, :-1]})
        record = bl.Graph(bl.Record("A", _RESULT.format("*"), positions=-1))
        source, target = bl.Context(self.model, record), start.fork(record)
        source.feed({"A": self.corrupted})
        target.feed({"A": self.clean[:, -1:]})
        new, old = source.cache("A"), target.cache("A")

        def path(layer: int, head: int) -> bl.Graph:
            change = (new["result", layer] - old["result", layer])[:, :, [head]]
            edges = (
                bl.Steer("A", _QUERY.format(n), change * to) for n, to in self.receivers.items()
            )
            return bl.Graph(*edges)

        def measure(fork: bl.Context) -> Tensor:
            return self.difference(fork.logits("A", self.clean[:, -1:])[:, 0])

        return torch.tensor(bl.grid(start, path, measure, **SENDERS)["value"].tolist())

    def lens_paths(self) -> Tensor:
        bridge = self.bridge
        bridge.set_use_attn_result(True)
        new, old = (bridge.run_with_cache(ids)[1] for ids in (self.corrupted, self.clean))
        bridge.set_use_attn_result(False)
        bridge.set_use_split_qkv_input(True)

        def add(change: Tensor, x: Tensor, hook: Any) -> Tensor:
            return torch.cat([x[:, :-1], x[:, -1:] + change], dim=1)

        found = []
        for layer, head in product(*SENDERS.values()):
            change = (new[_RESULT.format(layer)] - old[_RESULT.format(layer)])[:, -1:, [head]]
            hooks = [
                (_QUERY.format(n), partial(add, change * to)) for n, to in self.receivers.items()
            ]
            found.append(self.difference(bridge.run_with_hooks(self.clean, fwd_hooks=hooks)[:, -1]))
        bridge.set_use_split_qkv_input(False)
        return torch.stack(found)
