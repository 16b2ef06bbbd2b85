"""A sender and a receiver that have read their cards, and the steps that change their state."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import bridgelens as bl

from .cards import Chat, turns
from .senders import Source, translation

if TYPE_CHECKING:
    from bridgelens.edges import Edge
    from bridgelens.generation import Generation

HEADER = "The following is {name}'s record. It is not yours."
"""The first sentence names the owner, and the second denies it to whoever reads the memory."""


@dataclass(frozen=True, eq=False)
class Pair:
    """A sender and a receiver that have each read a card, with one row for each episode.

    Attributes:
        ctx: The context that holds both.
        sender: The sender's agent.
        receiver: The receiver's agent.
        cards: By agent, what each row has read: a system prompt, a card and a note that restates
            it.
        sender_names: What the receiver's card calls the sender.
        calibration: The mean of what `Channel.calibrate` measured.

    Example:
        >>> from bridgelens.designs.channels import Pair
        >>> ctx = bl.Context(model)
        >>> ctx.feed({"A": "My code word is tower.", "B": "My code word is lemon."})
        >>> pair = Pair(ctx, "B", "A", cards={}, sender_names=["Sam"])
        >>> linked = pair.under(bl.Splice(pair.sender, pair.receiver, weight=4.0))
        >>> linked.ctx.score("A", " My code word is", [" tower", " lemon"]).argmax(-1)
        tensor([1])
    """

    ctx: bl.Context
    sender: str
    receiver: str
    cards: Mapping[str, Sequence[Chat]]
    sender_names: Sequence[str]
    calibration: Sequence[float] = ()
    _restarted: bool = False
    _source: Source | None = None
    _seat: int = 0
    """How many senders the receiver was joined to before this one."""

    def under(self, *edges: Edge | bl.Graph) -> Pair:
        """The pair in a fork whose graph has these edges too.

        Where the sender has a model of its own, a `Splice` from it gets the run's translator.

        Args:
            *edges: Edges or whole graphs.

        Returns:
            The new pair. This one is unchanged.
        """
        graph = self.ctx.graph
        for edge in edges:
            graph += bl.Graph(*map(self._translate, bl.Graph() + edge))
        return replace(self, ctx=self.ctx.fork(graph))

    def _translate(self, edge: Edge) -> Edge:
        from bridgelens.specs.transforms import steps

        if not (self._source and isinstance(edge, bl.Splice)):
            return edge
        source, target = map(self.ctx.model_of, (edge.source, edge.target))
        if source is target or source is not self._source.model:
            return edge
        if edge.transform is not None and not self._source.transform:
            return edge  # The channel's own transform may be what joins the two.
        return replace(edge, transform=(*translation(self._source, target), *steps(edge.transform)))

    def restarted(self) -> Pair:
        """The pair with a new receiver that has read nothing, for a link that comes first.

        Returns:
            The new pair. Its `receiver` has another name, so build edges after this call.
        """
        name = f"{self.receiver}'"
        cards = {**self.cards, name: self.cards[self.receiver]}
        return replace(self, receiver=name, cards=cards, _restarted=True)

    def read(self) -> Pair:
        """The pair after a restarted receiver has read its card under the graph.

        Behind a placed memory it goes on with that chat, so the system prompt is not repeated.

        Returns:
            The new pair, which is ready to be questioned.
        """
        if not self._restarted:
            raise bl.BridgelensError(
                "The receiver has already read its card. Call `restarted()` before `read()`."
            )
        behind = any(
            isinstance(e, bl.Splice)
            and e.target == self.receiver
            and e.place != "overlay"
            and self.ctx.reads_alike(e.source, e.target)
            for e in self.ctx.graph
        )
        cards = [card[behind:] for card in self.cards[self.receiver]]
        return replace(feed(self, {self.receiver: cards}), _restarted=False)


def feed(pair: Pair, inputs: Mapping[str, Any]) -> Pair:
    """The pair in a fork in which some agents have read these inputs."""
    ctx = pair.ctx.fork()
    ctx.feed(inputs)
    return replace(pair, ctx=ctx)


def cut(pair: Pair) -> Pair:
    """The pair in a fork that has no edges."""
    return replace(pair, ctx=pair.ctx.fork(bl.Graph()))


def reflect(
    pairs: Sequence[Pair], writers: Sequence[str], tokens: int
) -> list[tuple[Pair, dict[str, Generation]]]:
    """Each pair after the writers have written so many tokens, and what they wrote.

    The pairs share their passes.
    """
    forks = [pair.ctx.fork() for pair in pairs]
    how: dict[str, Any] = {"max_tokens": tokens, "stop": False}
    if len(forks) == 1:  # Decoding alone is planned ahead, which is quicker.
        written = [forks[0].generate(*writers, **how)]
    else:
        written = bl.together(*forks).generate(*writers, **how)
    return [(replace(p, ctx=ctx), new) for p, ctx, new in zip(pairs, forks, written, strict=True)]


def with_header(pair: Pair, kind: str) -> tuple[Pair, str]:
    """The pair with an agent that has read the header, and that agent's name. It reads once."""
    name = f"{pair.sender}-header-{kind}"
    if name in pair.cards:
        return pair, name
    headers = [HEADER.format(name=sender) for sender in pair.sender_names]
    cards = [
        [system, *turns(f"{header}\n{card['content']}", note["content"])] if kind == "first" else []
        for header, (system, card, note) in zip(headers, pair.cards[pair.sender], strict=True)
    ]
    pair = replace(pair, cards={**pair.cards, name: cards})
    return feed(pair, {name: cards if kind == "first" else headers}), name
