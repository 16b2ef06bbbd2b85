"""The full check of a model: every site and edge against something computed another way."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cached_property, partial
from typing import Any

import torch
from pandas import DataFrame
from torch import Tensor
from transformers import DynamicCache

from ..context import Context
from ..edges import (
    Ablate,
    Edge,
    Hook,
    Inject,
    Mask,
    Patch,
    PatchState,
    Record,
    Rewrite,
    Splice,
    Steer,
)
from ..engine.self_check import comparable, relative_error, sample_ids, tolerance
from ..errors import BridgelensError
from ..graph import Graph
from ..model import Model
from ..models.backend import evaluate, silence_user_hooks
from ..models.module_map import layer_stack
from ..models.restoring import restoring
from ..models.sites import KINDS, kind_of, layer_of, site_name
from .chat_checks import Line, chat_checks

Comparison = tuple[Tensor, Tensor]

_WHOLES = {"q_input": "q", "k_input": "k", "v_input": "v", "result": "attn_out"}


@restoring
def check(model: Model) -> DataFrame:
    """Lists the edges and sites that a model supports, and compares each with another computation.

    It returns a table with the columns `check, status, error, reason`. The status is "exact" if the
    relative error is within rounding (1e-3 in float32, 0.3 in 16 bits), "refused" if bridgelens
    declines that use of the model, and otherwise "failed". A site that is not listed is one that
    the model lacks. A chat template is checked too: however a chat is cut into calls, its tokens
    must be the same.

    Args:
        model: From `bl.load`.

    Example:
        >>> from transformers import GPT2Config, GPT2LMHeadModel
        >>> tiny = GPT2LMHeadModel(GPT2Config(n_layer=2, n_head=2, n_embd=16))  # It is untrained.
        >>> small = bl.load(tiny, tokenizer=model.tokenizer)
        >>> status = bl.check(small).set_index("check")["status"]
        >>> status["Steer"], status["PatchState"]  # GPT-2 has no recurrent state.
        ('exact', 'refused')
    """
    lines: list[Line] = []
    evaluate(model.module)
    silence_user_hooks(model.module)
    for name, against, compare in _Checks(model).all():
        try:
            error = relative_error(*compare())
        except BridgelensError as refusal:
            lines.append((name, "refused", None, str(refusal)))
        else:
            status = "exact" if error <= tolerance(model) else "failed"
            lines.append((name, status, error, f"against {against}"))
    return DataFrame([*lines, *chat_checks(model)], columns=["check", "status", "error", "reason"])


class _Checks:
    """Agent A reads `own` and agent B `other`. Edges then act on A while it reads `more`."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self.own, self.other, self.more = (
            sample_ids(model, count, seed)[0].tolist() for count, seed in ((5, 1), (5, 2), (2, 3))
        )
        self.sites, self.site = model._backend.sites, site_name("in", model.n_layers // 2)
        self.base = Context(model, Graph(Record("B", self.site)))
        self.base.feed({"A": self.own, "B": self.other})

    def all(self) -> Iterator[tuple[str, str, Callable[[], Comparison]]]:
        stock = "the stock model"
        yield "no edge", stock, lambda: (self.after(), self.stock(self.own + self.more))
        for kind in dict.fromkeys(map(kind_of, self.sites.names)):
            names = self.sites.expand(site := KINDS[kind].name)
            is_everywhere = "*" not in site or len(names) == self.sites.layers
            where = "" if is_everywhere else f", in layers {list(map(layer_of, names))}"
            if kind in _WHOLES and site_name(_WHOLES[kind], layer_of(names[0])) in self.sites.named:
                yield site, f"the same edit for all heads{where}", partial(self.by_head, names)
            elif kind == "beta":
                yield site, f"the spliced share of the pattern{where}", partial(self.beta, names[0])
            elif all(name in self.lens_cache for name in names):
                yield (
                    site,
                    f"TransformerLens{where}",
                    partial(self.record, names, self.lens_cache),
                )
            else:
                yield site, f"the same tokens in one feed{where}", partial(self.record, names, {})
        by_hand = "the stock model's cache, edited by hand"
        masked = by_hand if self.sites.recurrent else "the stock model under a 4D mask"
        yield "Splice overlay", masked, partial(self.link, 0)
        yield "Splice offset", masked, partial(self.link, 3)
        yield "Splice before", "the stock model on the joined inputs", self.link_before
        yield "Splice live", "the same KV cache as a fixed link", self.live
        where = f", in layers {self.sites.attending}" if self.sites.recurrent else ""
        yield "Mask", masked + where, self.mask
        yield "Rewrite", "the stock model on the source's input", self.rewrite
        yield "PatchState", by_hand, self.patch_state
        for edge in (Steer, Hook, Inject, Patch, Ablate):
            yield edge.__name__, "a hook on the stock model", partial(self.edit, edge)

    def after(self, *edges: Edge) -> Tensor:
        ctx = self.base.fork(Graph(*edges))
        ctx.feed({"A": self.more})
        return comparable(self.model, ctx.logits("A")[0])

    def stock(self, ids: list[int], positions: Any = None, mask: Tensor | None = None) -> Tensor:
        extra: dict[str, Any] = {}
        if mask is not None:
            # A 4D mask replaces the model's own, so it has to carry any sliding window.
            at = extra["position_ids"] = self.tensor(positions)
            masks = {
                "sliding_attention" if window else "full_attention": mask.to(at.device)
                .masked_fill(at.T - at >= (window or 2**31), -torch.inf)[None, None]
                .to(self.model.dtype)
                for window in set(self.model._backend.windows)
            }
            extra["attention_mask"] = masks if len(masks) > 1 else masks.popitem()[1]
        return comparable(
            self.model, self.model._backend.reference(self.tensor(ids), **extra)[0, -1]
        )

    def tensor(self, ids: list[int]) -> Tensor:
        return torch.tensor([ids], device=self.model.device)

    @cached_property
    def lens_cache(self) -> Mapping[str, Tensor]:
        """It is empty for a model that TransformerLens cannot run."""
        with suppress(BridgelensError):
            found = self.model.bridge().run_with_cache(self.tensor(self.own + self.more))[1]
            # Where it leaves attention to the model, it shows the pattern in place of the scores.
            scores = (name for name in found if kind_of(name) == "attn_scores")
            unreal = {name for name in scores if found[name].min() >= 0}
            return {name: x for name, x in found.items() if name not in unreal}
        return {}

    def record(self, names: list[str], reference: Mapping[str, Tensor]) -> Comparison:
        ctx = Context(self.model, Graph(Record("A", *names)))
        reference = reference or ctx.read("A", self.own + self.more, *names)
        for part in (self.own, self.more):
            ctx.feed({"A": part})
        ours, theirs = (
            torch.cat([cache[name].cpu().flatten() for name in names])
            for cache in (ctx.cache("A"), reference)
        )
        if len(theirs) == 2 * len(ours):  # Its hook_q may have each head's output gate too.
            theirs = theirs.view(-1, 2, self.sites.shape(names[0])[-1])[:, 0].flatten()
        # A hidden key's score is minus infinity here, and may be any number in TransformerLens.
        hidden = ours.isneginf() & (kind_of(names[0]) == "attn_scores")
        return ours.masked_fill(hidden, 0), theirs.masked_fill(hidden, 0)

    def by_head(self, names: list[str]) -> Comparison:
        """Takes B's tokens at a site that has a part for each head, and at the whole it feeds."""

        def patch(sites: Iterable[str]) -> Tensor:
            ctx = Context(self.model, Graph(*(Patch("B", "A", site) for site in sites)))
            ctx.feed({"A": self.own, "B": self.other[:-1] + self.own[-1:]})
            return comparable(self.model, ctx.logits("A")[0])

        wholes = (site_name(_WHOLES[kind_of(name)], layer_of(name)) for name in names)
        return patch(names), patch(wholes)

    def beta(self, beta: str) -> Comparison:
        pattern = site_name("pattern", layer_of(beta))
        ctx = self.base.fork(Graph(Splice("B", "A")))
        cache = ctx.read("A", self.more, beta, pattern)
        return cache[beta], cache[pattern][..., : len(self.other)].sum(dim=-1).mT

    def by_hand(self, change: Callable[[Any, Any], None], offset: int = 0) -> Tensor:
        """Goes on from A's stock cache, after `change` has had each layer of it, and of B's."""

        def read(ids: list[int], start: int, cache: Any) -> Tensor:
            at = self.tensor(list(range(start, start + len(ids))))
            keyword = "past_key_values" if self.sites.attending else "cache_params"
            inputs = {keyword: cache, "position_ids": at, "use_cache": True}
            return self.model._backend.reference(self.tensor(ids), **inputs)[0, -1]

        own, other = (DynamicCache(config=self.model.module.config) for _ in range(2))
        read(self.own, 0, own), read(self.other, offset, other)
        for layers in zip(own.layers, other.layers, strict=True):
            change(*layers)
        steps = enumerate(self.more, len(self.own))
        return comparable(self.model, [read([token], at, own) for at, token in steps][-1])

    def with_keys(self, new: Callable[[Tensor, Tensor], Tensor], offset: int = 0) -> Tensor:
        def change(own: Any, other: Any) -> None:
            if getattr(own, "keys", None) is not None:
                own.keys, own.values = new(own.keys, other.keys), new(own.values, other.values)

        return self.by_hand(change, offset)

    def patch_state(self) -> Comparison:
        def change(own: Any, other: Any) -> None:
            if hasattr(own, "conv_states"):
                own.conv_states, own.recurrent_states = other.conv_states, other.recurrent_states

        return self.after(PatchState("B", "A")), self.by_hand(change)

    def link(self, offset: int) -> Comparison:
        ours = self.after(Splice("B", "A", weight=2.0, offset=offset))
        if self.sites.recurrent:  # Keys that are there twice have twice the weight.
            return ours, self.with_keys(
                lambda own, other: torch.cat([other, other, own], 2), offset
            )
        ids, n = self.other + self.own + self.more, len(self.other)
        mask = _causal(len(ids))
        mask[n:, :n] = -torch.inf
        mask[-len(self.more) :, :n] = torch.tensor(2.0).log()
        return ours, self.stock(ids, [*range(offset, offset + n), *range(len(ids) - n)], mask)

    def link_before(self) -> Comparison:
        ctx = self.base.fork(Graph(Splice("B", "C", place="before")))
        ctx.feed({"C": self.more})
        return comparable(self.model, ctx.logits("C")[0]), self.stock(self.other + self.more)

    def live(self) -> Comparison:
        ctx = Context(self.model, Graph(Splice("B", "A", live_weight=1.0)))
        for inputs in (
            {"A": self.own},
            {"B": self.other[:2]},
            {"B": self.other[2:]},
            {"A": self.more},
        ):
            ctx.feed(inputs)
        return comparable(self.model, ctx.logits("A")[0]), self.after(Splice("B", "A"))

    def mask(self) -> Comparison:
        if self.sites.recurrent:
            ours = self.after(Mask("A", [2, 3], layers=self.sites.attending or None))
            return ours, self.with_keys(lambda own, _: own[:, :, [0, 1, 4]])
        ids = self.own + self.more
        mask = _causal(len(ids))
        mask[len(self.own) :, 2:4] = -torch.inf
        return self.after(Mask("A", [2, 3])), self.stock(ids, list(range(len(ids))), mask)

    def rewrite(self) -> Comparison:
        ours = self.after(Rewrite("B", "A", lambda own, other, layer: other))
        if self.sites.recurrent:
            return ours, self.with_keys(lambda _, other: other)
        return ours, self.stock(self.other + self.more)

    def edit(self, kind: type[Edge]) -> Comparison:
        """Adds B's last state to A's new tokens, or patches in the states that B has for them."""
        source = Context(self.model).read("B", self.other + self.more, self.site)
        states, held = source[self.site], len(self.own)
        message = states[0, held - 1]
        edges = {
            Steer: Steer("A", self.site, message),
            Hook: Hook("A", self.site, lambda x, hook: x + message.to(x)),
            Inject: Inject("B", "A", read=self.site, write=self.site),
            Patch: Patch(source, "A", self.site),
            Ablate: Ablate("A", self.site, to=states[:, held:]),
        }

        def hook(module: object, args: tuple[Tensor, ...], kwargs: dict[str, Any]) -> Any:
            x = (args[0] if args else kwargs["hidden_states"]).clone()
            # A model with several streams may have their axis first.
            tokens = x if x.shape == states.shape else x.movedim(0, 2)
            new = tokens[:, held:] + message.to(x)
            tokens[:, held:] = states[:, held:].to(x) if kind in (Patch, Ablate) else new
            return ((x, *args[1:]), kwargs) if args else (args, kwargs | {"hidden_states": x})

        ours = self.after(edges[kind])
        block = layer_stack(self.model.module)[layer_of(self.site)]
        with block.register_forward_pre_hook(hook, with_kwargs=True):
            return ours, self.stock(self.own + self.more)


def _causal(size: int) -> Tensor:
    return torch.full((size, size), -torch.inf).triu(diagonal=1)
