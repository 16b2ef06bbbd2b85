"""Single interventions and readouts, on a short prompt and on a batch of long ones."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from pandas import DataFrame, concat
from torch import Tensor

import bridgelens as bl

from .peers import Edit, Peer, peers
from .race import Way, race
from .setup import Setup

SHAPES, FEATURES = ((1, 16), (8, 256)), 8192
Ways = tuple[Way, dict[str, Way]]


def benchmark(setup: Setup) -> DataFrame:
    """A job that only passes arguments to the transformers model has that as its one peer."""
    tables, others = {}, peers(setup)
    for rows, length in SHAPES:
        jobs = _Jobs(setup, others, setup.ids(2, rows, length).to(setup.model.device))
        for name in (name for name in vars(_Jobs) if not name.startswith("_")):
            ours, theirs = getattr(jobs, name)()
            found = race(setup.model, ours, theirs, {}, setup.repeats, limit=False)
            tables[name, f"{rows} x {length}"] = found
    return concat(tables).sort_index(level=0, sort_remaining=False)


class _Jobs:
    """Each public method gives our way to do a job, and the peers' ways."""

    def __init__(self, setup: Setup, others: dict[str, Peer], both: Tensor) -> None:
        self._model, self._stock, (self._ids, self._other) = setup.model, setup.stock, both
        self._peers, self._layer = others, setup.model.n_layers // 2
        self._site = f"blocks.{self._layer}.hook_resid_post"
        self._choices = setup.ids(4, 3).to(both.device)

    def _ours(self, *edges: Any, grad: bool = False) -> Tensor:
        ctx = bl.Context(self._model, bl.Graph(*edges), grad=grad)
        ctx.feed({"A": self._ids})
        return ctx.logits("A")

    def _read(self, site: str, ids: Tensor | None = None, **options: Any) -> Any:
        return bl.Context(self._model).read("A", self._ids if ids is None else ids, site, **options)

    def _each(self, way: Callable[[Peer], Tensor]) -> dict[str, Way]:
        return {name: partial(way, peer) for name, peer in self._peers.items()}

    def _edited(self, peer: Peer, change: Callable[[Tensor], Tensor], *site: Any) -> Tensor:
        return peer.logits(self._ids, Edit(self._layer, change, *site))[:, -1]

    def _edit(self, edges: list[Any], change: Callable[[Tensor], Tensor], *site: Any) -> Ways:
        return partial(self._ours, *edges), self._each(lambda p: self._edited(p, change, *site))

    def next_token(self) -> Ways:
        return self._ours, self._each(lambda peer: peer.logits(self._ids)[:, -1])

    def log_probabilities(self) -> Ways:
        def theirs(peer: Peer) -> Tensor:
            logits = peer.logits(self._ids, keep=0)[:, :-1].float()
            return logits.log_softmax(-1).take_along_dim(self._ids[:, 1:, None], 2)[..., 0]

        return lambda: bl.Context(self._model).logprobs("A", self._ids)[:, 1:], self._each(theirs)

    def four_choices(self) -> Ways:
        rows, choices = len(self._ids), self._choices

        def ours() -> Tensor:
            ctx = bl.Context(self._model)
            ctx.feed({"A": self._ids[:, :-1]})
            return ctx.score("A", self._ids[:, -1:], choices.tolist())

        def stock() -> Tensor:
            """The prompt is read once, and its KV cache repeated for the choices."""
            cache = self._stock(self._ids[:, :-1], logits_to_keep=1).past_key_values
            cache.batch_repeat_interleave(len(choices))
            wanted = choices.repeat(rows, 1)
            ids = torch.cat([self._ids[:, -1:].repeat_interleave(len(choices), 0), wanted], 1)
            logs = self._stock(ids[:, :-1], past_key_values=cache).logits.float().log_softmax(-1)
            return logs.take_along_dim(wanted[..., None], 2).sum((1, 2)).view(rows, -1)

        return ours, {"stock": stock}

    def sampling(self) -> Ways:
        """So low a `top_p` leaves one token, and both must then write the same text."""
        how: dict[str, Any] = {"temperature": 0.7, "top_p": 1e-6, "repetition_penalty": 1.2}

        def ours() -> Tensor:
            ctx = bl.Context(self._model)
            ctx.feed({"A": self._ids})
            return torch.tensor(ctx.generate("A", max_tokens=16, stop=[], **how)["A"].tokens)

        def stock() -> Tensor:
            more = {"do_sample": True, "max_new_tokens": 16, "top_k": 0, "eos_token_id": None}
            mask = torch.ones_like(self._ids)
            return self._stock.generate(self._ids, attention_mask=mask, **how, **more)[:, -16:]

        return ours, {"stock": stock}

    def residual_stream(self) -> Ways:
        def some(found: Any) -> Tensor:
            return torch.stack([x[:, -1, 0] for x in found])

        theirs = self._each(lambda peer: some(peer.read(self._ids, range(self._model.n_layers))))
        return lambda: some(self._read("blocks.*.hook_resid_post").values()), theirs

    def attention_patterns(self) -> Ways:
        def some(found: Any) -> Tensor:
            return torch.stack([x[:, :, -1] for x in found])

        theirs = self._each(lambda peer: some(peer.patterns(self._ids)))
        return lambda: some(self._read("blocks.*.attn.hook_pattern").values()), theirs

    def steering_vector(self) -> Ways:
        def theirs(peer: Peer) -> Tensor:
            [x] = peer.read(torch.cat([self._ids, self._other]), [self._layer])
            positive, negative = x[:, -1].chunk(2)
            return (positive - negative).mean(0)

        ours = partial(bl.steering_vector, self._model, self._ids, self._other, self._site)
        return ours, self._each(theirs)

    def head_ablation(self) -> Ways:
        width = self._stock.get_decoder().layers[self._layer].self_attn.head_dim
        head = torch.arange(width, device=self._ids.device)
        edge = bl.Ablate("A", f"blocks.{self._layer}.attn.hook_z", heads=0)
        return self._edit([edge], lambda z: z.index_fill(2, head, 0), "attn.hook_z")

    def erasure(self) -> Ways:
        axes = torch.eye(4, self._model.width).to(self._model.device, self._model.dtype)
        edge = bl.Erase("A", self._site, axes[:2], axes[2:], axes[0])
        return self._edit([edge], lambda x: x - (x - axes[0]) @ axes[2:].T @ axes[:2])

    def activation_patch(self) -> Ways:
        def ours() -> Tensor:
            source = self._read(self._site, self._other)
            return self._ours(bl.Patch(source, "A", self._site, positions=3))

        def theirs(peer: Peer) -> Tensor:
            [x] = peer.read(self._other, [self._layer])
            return self._edited(peer, lambda own: torch.cat([own[:, :3], x[:, 3:4], own[:, 4:]], 1))

        return ours, self._each(theirs)

    def injection(self) -> Ways:
        """The peers read the sender only as far as the layer. We keep it able to go on."""

        def ours() -> Tensor:
            ctx = bl.Context(self._model)
            ctx.feed({"B": self._other})
            ctx = ctx.fork(bl.Graph(bl.Inject("B", "A", read=self._site, write=self._site)))
            ctx.feed({"A": self._ids})
            return ctx.logits("A")

        def theirs(peer: Peer) -> Tensor:
            [x] = peer.read(self._other, [self._layer])
            return self._edited(peer, lambda own: own + x[:, -1:])

        return ours, self._each(theirs)

    def attention_knockout(self) -> Ways:
        length = self._ids.shape[1]
        mask = torch.ones(1, 1, length, length, dtype=torch.bool, device=self._ids.device).tril()
        mask[..., -1, 1:4] = False
        run = partial(self._stock, self._ids, mask, logits_to_keep=1, use_cache=False)
        edge = bl.Mask("A", [1, 2, 3], positions=-1)
        return lambda: self._ours(edge), {"stock": lambda: run().logits[:, -1]}

    def own_hook(self) -> Ways:
        return self._edit([bl.Hook("A", self._site, lambda x, hook: x / 2)], lambda x: x / 2)

    def nnsight_trace(self) -> Ways:
        def ours() -> Tensor:
            ctx = bl.Context(self._model)
            with ctx.trace(ctx.feed, {"A": self._ids}) as tracer:
                tracer["A"].blocks[self._layer].hook_resid_post.output /= 2
            return ctx.logits("A")

        return ours, self._each(lambda peer: self._edited(peer, lambda x: x / 2))

    def cache_rewrite(self) -> Ways:
        """The next token is read after the KV cache has taken another prompt's values."""
        word = self._ids[:, :1]

        def ours() -> Tensor:
            edge = bl.Rewrite("B", "A", lambda own, other, layer: (own[0], other[1]))
            ctx = bl.Context(self._model, bl.Graph(edge))
            ctx.feed({"A": self._ids, "B": self._other})
            return ctx.logits("A", word)

        def stock() -> Tensor:
            cache = self._stock.get_decoder()(torch.cat([self._ids, self._other])).past_key_values
            for layer in cache.layers:
                layer.keys, layer.values = layer.keys.chunk(2)[0], layer.values.chunk(2)[1]
            return self._stock(word, past_key_values=cache).logits

        return ours, {"stock": stock}

    def sae_feature(self) -> Ways:
        sae: Any = torch.nn.Module()
        width, layers = self._model.width, torch.nn
        sae.encode = layers.Sequential(layers.Linear(width, FEATURES), layers.ReLU())
        sae.decode = layers.Linear(FEATURES, width)
        sae.to(self._model.device, self._model.dtype).requires_grad_(False)
        push = torch.eye(1, FEATURES)[0].to(self._model.device, self._model.dtype)

        def steered(x: Tensor) -> Tensor:
            features = sae.encode(x)
            return sae.decode(features + push) + x - sae.decode(features)

        steer = bl.Steer("A", f"{self._site}.hook_sae_acts_post", push)
        return self._edit([bl.SAE("A", self._site, sae), steer], steered)

    def gradient_of_a_vector(self) -> Ways:
        vector = torch.zeros(self._model.width, device=self._model.device, requires_grad=True)

        @torch.enable_grad()
        def gradient(way: Way) -> Tensor:
            logits: Any = way()
            return torch.autograd.grad(logits[:, 100].mean(), vector)[0]

        theirs = self._each(lambda peer: self._edited(peer, lambda x: x + vector.to(x.dtype)))
        ours = partial(self._ours, bl.Steer("A", self._site, vector), grad=True)
        return partial(gradient, ours), {name: partial(gradient, x) for name, x in theirs.items()}
