"""The channels that a protocol can name. Published ones follow their authors' descriptions."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal

from pydantic import Field

import bridgelens as bl

from ..linked import stored
from ..linked.cards import HEADERS, turns
from ..linked.config import BASELINE, block_at
from ..linked.links import Addressed, Channel, Link, load_mark, special_ids
from ..linked.pairs import Pair, feed
from ..settings import Share, Strength

if TYPE_CHECKING:
    from jaxtyping import Float
    from torch import Tensor

Steps = Annotated[int, Field(ge=1, le=1000, strict=True)]

TEXT = "text-tagged"
REQUEST = "Repeat that."
"""The prompt of a sender that must think or write before it sends."""
RECEIPT = "OK."
"""What a receiver replies to a message, so that the questions begin a new turn."""
_BEFORE = Link(place="before")


class NoLink(Channel):
    """Nothing reaches the receiver."""

    def connect(self, pair: Pair) -> Pair:
        return pair


class Text(Channel):
    """The sender's note as a message, under a header that names the sender."""

    def connect(self, pair: Pair) -> Pair:
        return _tell(pair, [card[-1]["content"] for card in pair.cards[pair.sender]])


class Prefix(Channel):
    """The sender's whole cache, in front of the receiver's prompt."""

    def connect(self, pair: Pair) -> Pair:
        return _BEFORE.connect(pair.restarted()).read()


class LatentMAS(Prefix):
    """A prefix with latent steps (arXiv 2511.20639).

    A step feeds the sender its own final normed state, rescaled to the mean embedding norm.
    """

    steps: Steps = 10

    def connect(self, pair: Pair) -> Pair:
        ctx, site = pair.ctx, "unembed.hook_in"
        size = ctx.model_of(pair.sender).embeddings.float().norm(dim=-1).mean()
        thought: Any = turns(REQUEST)
        for _ in range(self.steps):
            ctx = ctx.fork(bl.Graph(bl.Record(pair.sender, site, positions=-1)))
            ctx.feed({pair.sender: thought})
            state = ctx.cache(pair.sender)[site].float()
            thought = state * size.to(state.device) / state.norm(dim=-1, keepdim=True)
            ctx = ctx.fork(bl.Graph())
        ctx.feed({pair.sender: thought})
        return super().connect(replace(pair, ctx=ctx))


class KVComm(Channel):
    """A prefix in the layers where the receiver attends to it most (Shi et al., ICLR 2026).

    Layer 0 is always sent, and every other layer keeps the sender's first token.
    """

    share: Share = 0.3

    def calibrate(self, pair: Pair) -> Float[Tensor, "rows layer"]:
        """The share of attention on a whole prefix, less its first token, by layer."""
        import torch

        pair = _BEFORE.connect(pair.restarted())
        sites = ("blocks.*.attn.hook_beta", "blocks.*.attn.hook_pattern")
        cache = pair.under(bl.Record(pair.receiver, *sites)).read().ctx.cache(pair.receiver)
        shares = []
        for layer in range(pair.ctx.model.n_layers):
            beta, pattern = (site.replace("*", str(layer)) for site in sites)
            by_token = cache[beta].float().mean(-1) - cache[pattern][..., 0].float().mean(1)
            shares.append(by_token.sum(-1).cpu() / (cache.positions[beta] >= 0).sum(-1).cpu())
        return torch.stack(shares, -1)

    def connect(self, pair: Pair) -> Pair:
        layers = range(pair.ctx.model.n_layers)
        if len(pair.calibration) != len(layers):
            raise bl.BridgelensError(
                "KVComm needs a score for each layer in pair.calibration. Run it in an Audit, or "
                "give it the mean of its `calibrate`."
            )
        ranked = sorted(layers, key=lambda layer: -pair.calibration[layer])
        sent = {0, *ranked[: max(1, round(self.share * len(layers)))]}
        pair = pair.restarted()
        ends = (pair.sender, pair.receiver)
        edges = [bl.Splice(*ends, place="before", layers=sorted(sent))]
        if others := [layer for layer in layers if layer not in sent]:
            edges.append(bl.Splice(*ends, place="before", layers=others, span=0))
        return pair.under(*edges).read()


class Activation(Channel):
    """One state, at the last token of a prompt that both copies read (arXiv 2501.14082)."""

    _crosses: ClassVar[bool] = False

    combine: Literal["replace", "sum", "mean"] = "replace"
    depth: Share = 0.8
    """The block whose output is sent and written, as a share of the layers."""

    def connect(self, pair: Pair) -> Pair:
        site = f"blocks.{block_at(self.depth, pair.ctx.model.n_layers)}.hook_resid_post"
        agents = (pair.sender, pair.receiver)
        edge: Any = bl.Patch(*agents, site, positions=-1)
        prompts = dict.fromkeys(agents, turns(REQUEST))
        if self.combine != "replace":
            ctx = pair.under(*(bl.Record(agent, site, positions=-1) for agent in agents)).ctx
            ctx.feed(prompts)
            theirs, own = (ctx.cache(agent)[site][:, 0].float() for agent in agents)
            change = theirs if self.combine == "sum" else (theirs - own) / 2
            edge = bl.Steer(pair.receiver, site, change, positions=-1)
            del prompts[pair.sender]
        ctx = pair.under(edge).ctx
        ctx.feed(prompts)
        ctx = ctx.fork(pair.ctx.graph)
        ctx.feed({pair.receiver: turns(REQUEST, RECEIPT)[1:]})
        return replace(pair, ctx=ctx)


class Cipher(Channel):
    """Expected embeddings in place of sampled tokens, as a tagged message (Pham et al., ICLR 2024).

    The message ends before the first vector whose nearest token is a special one.
    """

    _crosses: ClassVar[bool] = False

    temperature: Strength = 0.5
    max_tokens: Steps = 48

    def connect(self, pair: Pair) -> Pair:
        import torch

        ctx = pair.ctx.fork()
        ctx.feed({pair.sender: turns(REQUEST)})
        table, special = ctx.model.embeddings.float(), special_ids(ctx.model)
        half_norms = table.square().sum(-1) / 2
        messages: list[list[Tensor]] = [[] for _ in pair.sender_names]
        writing = set(range(len(messages)))
        for step in range(1, self.max_tokens + 1):
            vectors = (ctx.logits(pair.sender) / self.temperature).softmax(-1).to(table) @ table
            nearest = (vectors @ table.T - half_norms).argmax(-1).tolist()
            writing = {row for row in writing if nearest[row] not in special}
            for row in writing:
                messages[row].append(vectors[row])
            if not writing or step == self.max_tokens:
                break
            ctx.feed({pair.sender: vectors[:, None]})
        return _tell(pair, [torch.stack(message) if message else "" for message in messages])


class Marked(Channel):
    """An overlay of the sender's whole memory, under a trained mark of whose it is.

    Attributes:
        file: The mark. By default, the one that ships for SmolLM2-360M-Instruct.
        weight: Of the sender's memory in the receiver's attention.
        control: "shuffled" mixes up the mark's numbers. "turned" puts the mark on the receiver's
            own memory, and none on the sender's.
    """

    file: str | None = None
    weight: Strength = 2.0
    control: Literal["none", "shuffled", "turned"] = "none"

    def connect(self, pair: Pair) -> Pair:
        mark, link = load_mark(self.file, pair), Link(weight=self.weight)
        if self.control != "turned":
            return link.connect(
                pair, transform=_shuffle(mark) if self.control == "shuffled" else mark
            )
        own, clone = pair.ctx.tokens(pair.receiver), f"{pair.receiver}-marked"
        hidden = bl.Mask(pair.receiver, [range(len(ids)) for ids in own])
        marked = bl.Splice(clone, pair.receiver, transform=mark)
        return link.connect(feed(pair, {clone: own}).under(hidden, marked))

    def _controls(self) -> dict[str, Channel]:
        kinds = ("shuffled", "turned") if self.control == "none" else ()
        return {kind: self.model_copy(update={"control": kind}) for kind in kinds}

    def _contents(self) -> str:
        return stored.hash_file(self.file)


class Fused(Channel):
    """A small version of Cache-to-Cache (Fu et al., ICLR 2026), on the two cards.

    Attributes:
        file: The fuser, which fits one pair of models.
    """

    file: str | None = None

    def connect(self, pair: Pair) -> Pair:
        models = map(pair.ctx.model_of, (pair.sender, pair.receiver))
        fuser = stored.load_link("fuser", self.file, *models)
        return pair.under(bl.Rewrite(pair.sender, pair.receiver, fuser))

    def _contents(self) -> str:
        if self.file is None:
            raise bl.BridgelensError(
                "No fuser ships with bridgelens. Make one with `bridgelens train fuser`, and give "
                'it as { name = "mine", channel = "fused", file = "fuser.safetensors" }.'
            )
        return stored.hash_file(self.file)


def _tell(pair: Pair, messages: Sequence[Any]) -> Pair:
    headers = (HEADERS["tagged"].format(partner=name) + ":\n" for name in pair.sender_names)
    said = [turns(list(parts), RECEIPT) for parts in zip(headers, messages, strict=True)]
    return feed(pair, {pair.receiver: said})


def _shuffle(mark: Any) -> Any:
    """A transform of the same size in each layer, whose numbers have lost their places."""
    import torch

    out, generator = copy.deepcopy(mark), torch.Generator().manual_seed(0)
    for layer in (*out.shift.flatten(0, 2), *out.seats.flatten(0, 2), *out.level.flatten(0, 1)):
        order = torch.randperm(layer.numel(), generator=generator)
        layer.copy_(layer.flatten()[order].view_as(layer))
    return out


CHANNELS: dict[str, Channel] = {
    BASELINE: NoLink(),
    "overlay": Link(),
    "before": _BEFORE,
    "after": Link(place="after"),
    "prefix": Prefix(),
    "latentmas": LatentMAS(),
    "kvcomm": KVComm(),
    "activation": Activation(),
    "cipher": Cipher(),
    TEXT: Text(),
    "repaired": Link(place="before", gap=64, weight=4.0, header="first", leave_out="sentences"),
    "marked": Marked(),
    "fused": Fused(),
    "addressed": Addressed(),
}
"""The channels that a protocol can name. Run folders store the name, so an entry never changes."""
