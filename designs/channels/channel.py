"""The interface between a channel and its audit."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import bridgelens as bl

from ..ownership.conditions import Settings
from .materials import Chat

if TYPE_CHECKING:
    from jaxtyping import Float
    from torch import Tensor

    from bridgelens.edges import Edge


@dataclass(frozen=True, eq=False)
class Pair:
    """A sender and a receiver that have each read a card, with one row for each episode."""

    ctx: bl.Context
    sender: str
    receiver: str
    cards: Mapping[str, Sequence[Chat]]
    """By agent, what each row has read: a system prompt, a card and a note that restates it."""
    sender_names: Sequence[str]
    """What the receiver's card calls the sender."""
    calibration: Sequence[float] = ()
    """The mean of what `Channel.calibrate` measured."""
    _restarted: bool = False

    def under(self, *edges: Edge | bl.Graph) -> Pair:
        """The pair in a fork whose graph has these edges too."""
        graph = self.ctx.graph
        for edge in edges:
            graph += edge
        return replace(self, ctx=self.ctx.fork(graph))

    def restarted(self) -> Pair:
        """The pair with a new receiver that has read nothing, for a link that comes first."""
        name = f"{self.receiver}'"
        cards = {**self.cards, name: self.cards[self.receiver]}
        return replace(self, receiver=name, cards=cards, _restarted=True)

    def read(self) -> Pair:
        """The pair after a restarted receiver has read its card under the graph.

        Behind a placed memory it goes on with that chat, so the system prompt is not repeated.
        """
        if not self._restarted:
            raise bl.BridgelensError(
                "The receiver has already read its card. Call `restarted()` before `read()`."
            )
        behind = any(
            isinstance(e, bl.Splice) and e.target == self.receiver and e.place != "overlay"
            for e in self.ctx.graph
        )
        pair = replace(self.under(), _restarted=False)
        pair.ctx.feed({self.receiver: [card[behind:] for card in self.cards[self.receiver]]})
        return pair


class Channel(Settings, ABC):
    """A way for a sender to reach a receiver. The fields of a subclass are its settings."""

    @abstractmethod
    def connect(self, pair: Pair) -> Pair:
        """The pair as it is when the receiver is questioned.

        `pair.ctx` is the channel's own fork. A row must not depend on the others in its batch.
        """

    def calibrate(self, pair: Pair) -> Float[Tensor, "rows value"] | None:
        """Override this to measure something on separate episodes, for `pair.calibration`."""
        return None


def special_ids(model: bl.Model) -> set[int]:
    """The tokens that a chat template adds, such as the end of a turn."""
    added = model.tokenizer.added_tokens_decoder
    return {*model.tokenizer.all_special_ids, *(id for id, token in added.items() if token.special)}
