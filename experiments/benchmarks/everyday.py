"""Single interventions and readouts, on a short prompt and on a batch of long ones."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from pandas import DataFrame, concat
from torch import Tensor

import bridgelens as bl

from .race import Way, race
from .setup import Setup

SHAPES, FEATURES = ((1, 16), (8, 256)), 8192
Ways = tuple[Way, Way]


def benchmark(setup: Setup) -> DataFrame:
    """The peer is the stock model with PyTorch's own hooks, which nnsight and TransformerLens wrap.

    It computes no KV cache, and only the logits that the job needs.
    """
    tables = {}
    for rows, length in SHAPES:
        jobs = _Jobs(setup, setup.ids(2, rows, length).to(setup.model.device))
        for name in (name for name in vars(_Jobs) if not name.startswith("_")):
            ours, stock = getattr(jobs, name)()
            found = race(setup.model, ours, {"stock": stock}, {}, setup.repeats, limit=False)
            tables[name, f"{rows} x {length}"] = found
    return concat(tables).sort_index(level=0, sort_remaining=False)


class _Jobs:
    """Each public method gives our way to do a job, and the stock model's."""

    def __init__(self, setup: Setup, both: Tensor) -> None:
        self._model, self._stock, (self._ids, self._other) = setup.model, setup.stock, both
        self._layer, self._blocks = setup.model.n_layers // 2, setup.stock.get_decoder().layers
        self._site = f"blocks.{self._layer}.hook_resid_post"
        self._block = self._blocks[self._layer]
        self._choices = setup.ids(4, 3).to(both.device)

    def _ours(self, *edges: Any, grad: bool = False, **others: Tensor) -> Tensor:
        ctx = bl.Context(self._model, bl.Graph(*edges), grad=grad)
        ctx.feed({"A": self._ids, **others})
        return ctx.logits("A")

    def _plain(self, **options: Any) -> Tensor:
        return self._stock(self._ids, logits_to_keep=1, use_cache=False, **options).logits[:, -1]

    def _hooked(self, edit: Callable[[Tensor], Tensor]) -> Tensor:
        with self._block.register_forward_hook(lambda _, __, x: edit(x)):
            return self._plain()

    def next_token(self) -> Ways:
        return self._ours, self._plain

    def log_probabilities(self) -> Ways:
        def stock() -> Tensor:
            logits = self._stock(self._ids, use_cache=False).logits[:, :-1].float()
            return logits.log_softmax(-1).take_along_dim(self._ids[:, 1:, None], 2)[..., 0]

        return lambda: bl.Context(self._model).logprobs("A", self._ids)[:, 1:], stock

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

        return ours, stock

    def residual_stream(self) -> Ways:
        def ours() -> Tensor:
            cache = bl.Context(self._model).read("A", self._ids, "blocks.*.hook_resid_pre")
            return torch.stack([x[:, -1, 0] for x in cache.values()])

        def stock() -> Tensor:
            found = self._stock.get_decoder()(self._ids, use_cache=False, output_hidden_states=True)
            return torch.stack([x[:, -1, 0] for x in found.hidden_states[:-1]])

        return ours, stock

    def attention_patterns(self) -> Ways:
        def ours() -> Tensor:
            cache = bl.Context(self._model).read("A", self._ids, "blocks.*.attn.hook_pattern")
            return torch.stack([x[:, :, -1] for x in cache.values()])

        def stock() -> Tensor:
            decoder, usual = self._stock.get_decoder(), self._stock.config._attn_implementation
            self._stock.set_attn_implementation("eager")
            found = decoder(self._ids, use_cache=False, output_attentions=True)
            self._stock.set_attn_implementation(usual)
            return torch.stack([x[:, :, -1] for x in found.attentions])

        return ours, stock

    def head_ablation(self) -> Ways:
        attention = self._block.self_attn

        def ablate(_: Any, given: tuple[Tensor]) -> None:
            given[0][..., : attention.head_dim] = 0

        def stock() -> Tensor:
            with attention.o_proj.register_forward_pre_hook(ablate):
                return self._plain()

        edge = bl.Ablate("A", f"blocks.{self._layer}.attn.hook_z", heads=0)
        return lambda: self._ours(edge), stock

    def activation_patch(self) -> Ways:
        def ours() -> Tensor:
            source = bl.Context(self._model).read("A", self._other, self._site)
            return self._ours(bl.Patch(source, "A", self._site, positions=3))

        def stock() -> Tensor:
            """The other prompt, too, goes only as far as the layer."""
            decoder = self._stock.get_decoder()
            x, at = decoder.embed_tokens(self._other), torch.arange(self._other.shape[1])
            turns = decoder.rotary_emb(x, at[None].to(x.device))
            for block in self._blocks[: self._layer + 1]:
                x = block(x, position_embeddings=turns)
            return self._hooked(lambda own: torch.cat([own[:, :3], x[:, 3:4], own[:, 4:]], 1))

        return ours, stock

    def attention_knockout(self) -> Ways:
        length = self._ids.shape[1]
        mask = torch.ones(1, 1, length, length, dtype=torch.bool, device=self._ids.device).tril()
        mask[..., -1, 1:4] = False
        edge = bl.Mask("A", [1, 2, 3], positions=-1)
        return lambda: self._ours(edge), lambda: self._plain(attention_mask=mask)

    def own_hook(self) -> Ways:
        edge = bl.Hook("A", self._site, lambda x, hook: x / 2)
        return lambda: self._ours(edge), lambda: self._hooked(lambda x: x / 2)

    def sae_feature(self) -> Ways:
        sae: Any = torch.nn.Module()
        width, layers = self._model.width, torch.nn
        sae.encode = layers.Sequential(layers.Linear(width, FEATURES), layers.ReLU())
        sae.decode = layers.Linear(FEATURES, width)
        sae.to(self._model.device, self._model.dtype).requires_grad_(False)
        push = torch.eye(1, FEATURES)[0].to(self._model.device, self._model.dtype)
        edges = (
            bl.SAE("A", self._site, sae),
            bl.Steer("A", f"{self._site}.hook_sae_acts_post", push),
        )

        def steered(x: Tensor) -> Tensor:
            features = sae.encode(x)
            return sae.decode(features + push) + x - sae.decode(features)

        return lambda: self._ours(*edges), lambda: self._hooked(steered)

    def gradient_of_a_vector(self) -> Ways:
        vector = torch.zeros(self._model.width, device=self._model.device, requires_grad=True)

        @torch.enable_grad()
        def ours() -> Tensor:
            logits = self._ours(bl.Steer("A", self._site, vector), grad=True)
            return torch.autograd.grad(logits[:, 100].mean(), vector)[0]

        @torch.enable_grad()
        def stock() -> Tensor:
            self._stock.requires_grad_(False)
            logits = self._hooked(lambda x: x + vector.to(x.dtype))
            return torch.autograd.grad(logits[:, 100].mean(), vector)[0]

        return ours, stock
