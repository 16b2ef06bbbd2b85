"""The full check of a model: every site and edge against something computed another way."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import Any

import torch
from pandas import DataFrame
from torch import Tensor

from ..context import Context
from ..edges import Ablate, Edge, Hook, Inject, Mask, Patch, Record, Rewrite, Splice, Steer
from ..engine.self_check import comparable, relative_error, sample_ids, tolerance
from ..errors import BridgelensError
from ..graph import Graph
from ..model import Model
from ..models.backend import evaluate, silence_user_hooks
from ..models.restoring import restoring
from ..models.sites import KINDS, kind_of, site_name
from .chat_checks import Line, chat_checks

Comparison = tuple[Tensor, Tensor]


@restoring
def check(model: Model) -> DataFrame:
    """A table with the columns `check, status, error, reason`.

    The status is "exact" if the relative error is within rounding (1e-3 in float32, 0.3 in 16
    bits), "refused" if bridgelens declines that use of the model, and otherwise "failed". A chat
    template is checked too: however a chat is cut into calls, its tokens must be the same.

    Args:
        model: From `bl.load`.
    """
    lines: list[Line] = []
    evaluate(model._module)
    silence_user_hooks(model._module)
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
        self.base = Context(model)
        self.base.feed({"A": self.own, "B": self.other})
        self.site = site_name("resid_pre", model.n_layers // 2)

    def all(self) -> Iterator[tuple[str, str, Callable[[], Comparison]]]:
        stock, lens = "the stock model", "TransformerLens"
        yield "no edge", stock, lambda: (self.after(), self.stock(self.own + self.more))
        names = self.model._backend.sites.names
        for site in dict.fromkeys(site_name(kind_of(n), "*") if n[0] == "b" else n for n in names):
            if KINDS[kind_of(site)].at.startswith("head"):
                yield site, "the same edit for all heads at once", partial(self.by_head, site)
            elif kind_of(site) != "beta":
                yield site, lens, partial(self.recorded, site)
        yield site_name("beta", "*"), "the spliced share of the pattern", self.beta
        masked = "the stock model under a 4D mask"
        yield "Splice overlay", masked, partial(self.link, 0)
        yield "Splice offset", masked, partial(self.link, 3)
        yield "Splice before", "the stock model on the joined inputs", self.joined
        yield "Splice live", "the same memory as a fixed link", self.live
        yield "Mask", masked, self.mask
        yield "Rewrite", "the stock model on the source's input", self.rewrite
        for edge in (Steer, Hook, Inject, Patch, Ablate):
            yield edge.__name__, f"a hook in {lens}", partial(self.edit, edge)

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
    def lens_caches(self) -> list[Any]:
        run = self.model.bridge().run_with_cache
        return [run(self.tensor(ids))[1] for ids in (self.own + self.more, self.other + self.more)]

    def recorded(self, site: str) -> Comparison:
        ctx = Context(self.model, Graph(Record("A", site)))
        for part in (self.own, self.more):
            ctx.feed({"A": part})
        names = self.model._backend.sites.expand(site)
        ours, theirs = (
            torch.stack([cache[name].cpu() for name in names])
            for cache in (ctx.cache("A"), self.lens_caches[0])
        )
        if theirs.numel() == 2 * ours.numel():  # Its hook_q may have each head's output gate too.
            theirs = theirs.view(*ours.shape[:-1], 2, -1)[..., 0, :]
        # A hidden key's score is minus infinity here, and any very low number in TransformerLens.
        hidden = ours.isneginf() & (theirs < -1e4)
        return ours.masked_fill(hidden, 0), theirs.masked_fill(hidden, 0)

    def by_head(self, site: str) -> Comparison:
        """Takes B's tokens at a site that has a part for each head, and at the whole it feeds."""
        kind = kind_of(site)
        whole = site_name("attn_out" if kind == "result" else kind[0], "*")

        def patched(at: str) -> Tensor:
            ctx = Context(self.model, Graph(Patch("B", "A", at)))
            ctx.feed({"A": self.own, "B": self.other[:-1] + self.own[-1:]})
            return comparable(self.model, ctx.logits("A")[0])

        return patched(site), patched(whole)

    def beta(self) -> Comparison:
        beta, pattern = site_name("beta", 0), site_name("pattern", 0)
        ctx = self.base.fork(Graph(Splice("B", "A"), Record("A", beta, pattern)))
        ctx.feed({"A": self.more})
        cache = ctx.cache("A")
        return cache[beta], cache[pattern][..., : len(self.other)].sum(dim=-1).mT

    def link(self, offset: int) -> Comparison:
        ours = self.after(Splice("B", "A", weight=2.0, offset=offset))
        ids, n = self.other + self.own + self.more, len(self.other)
        mask = _causal(len(ids))
        mask[n:, :n] = -torch.inf
        mask[-len(self.more) :, :n] = torch.tensor(2.0).log()
        return ours, self.stock(ids, [*range(offset, offset + n), *range(len(ids) - n)], mask)

    def joined(self) -> Comparison:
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
        ids = self.own + self.more
        mask = _causal(len(ids))
        mask[len(self.own) :, 2:4] = -torch.inf
        return self.after(Mask("A", [2, 3])), self.stock(ids, list(range(len(ids))), mask)

    def rewrite(self) -> Comparison:
        ours = self.after(Rewrite("B", "A", lambda own, other, layer: other))
        return ours, self.stock(self.other + self.more)

    def edit(self, kind: type[Edge]) -> Comparison:
        """Adds B's last state to A's new tokens, or patches in the states that B has for them."""
        device = self.model._layer_devices[self.model.n_layers // 2]
        states, held = self.lens_caches[1][self.site].to(device), len(self.own)
        message = states[0, held - 1]
        edges = {
            Steer: Steer("A", self.site, message),
            Hook: Hook("A", self.site, lambda x, hook: x + message),
            Inject: Inject("B", "A", read=self.site, write=self.site),
            Patch: Patch(self.lens_caches[1], "A", self.site),
            Ablate: Ablate("A", self.site, to=states[:, held:]),
        }

        def hook(x: Tensor, hook: object) -> Tensor:
            x = x.to(device)
            new = states[:, held:] if kind in (Patch, Ablate) else x[:, held:] + message
            return torch.cat([x[:, :held], new], dim=1)

        ids = self.tensor(self.own + self.more)
        theirs = self.model.bridge().run_with_hooks(ids, fwd_hooks=[(self.site, hook)])
        return self.after(edges[kind]), comparable(self.model, theirs[0, -1])


def _causal(size: int) -> Tensor:
    return torch.full((size, size), -torch.inf).triu(diagonal=1)
