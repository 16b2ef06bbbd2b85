"""Channels whose weights `bridgelens train` makes."""

from __future__ import annotations

import copy
from dataclasses import replace
from typing import Any, Literal

import bridgelens as bl

from ..linked import stored
from ..linked.pairs import Pair
from ..settings import Strength
from .channel import Channel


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
        model, receiver = pair.ctx.model_of(pair.receiver), pair.receiver
        mark = stored.module("mark", self.file, model, model)
        mark = mark.of(model, pair.sender_names, pair._seat)
        link = bl.Splice(pair.sender, receiver, weight=self.weight)
        if self.control != "turned":
            shuffles = self.control == "shuffled"
            return pair.under(replace(link, transform=_shuffle(mark) if shuffles else mark))
        pair, own, clone = pair.under(), pair.ctx.tokens(receiver), f"{receiver}-marked"
        pair.ctx.feed({clone: own})
        hidden = bl.Mask(receiver, [range(len(ids)) for ids in own])
        return pair.under(hidden, bl.Splice(clone, receiver, transform=mark), link)

    def _controls(self) -> dict[str, Channel]:
        kinds = ("shuffled", "turned") if self.control == "none" else ()
        return {kind: self.model_copy(update={"control": kind}) for kind in kinds}

    def _contents(self) -> str:
        return stored.contents(self.file)


class Fused(Channel):
    """A small version of Cache-to-Cache (Fu et al., ICLR 2026), on the two cards.

    Attributes:
        file: The fuser, which fits one pair of models.
    """

    file: str | None = None

    def connect(self, pair: Pair) -> Pair:
        models = map(pair.ctx.model_of, (pair.sender, pair.receiver))
        fuser = stored.module("fuser", self.file, *models)
        return pair.under(bl.Rewrite(pair.sender, pair.receiver, fuser))

    def _contents(self) -> str:
        if self.file is None:
            raise bl.BridgelensError(
                "No fuser ships with bridgelens. Make one with `bridgelens train fuser`, and give "
                'it as { name = "mine", channel = "fused", file = "fuser.safetensors" }.'
            )
        return stored.contents(self.file)


def _shuffle(mark: Any) -> Any:
    """A transform of the same size in each layer, whose numbers have lost their places."""
    import torch

    out, generator = copy.deepcopy(mark), torch.Generator().manual_seed(0)
    for layer in (*out.shift.flatten(0, 2), *out.seats.flatten(0, 2), *out.level.flatten(0, 1)):
        order = torch.randperm(layer.numel(), generator=generator)
        layer.copy_(layer.flatten()[order].view_as(layer))
    return out
