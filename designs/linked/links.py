"""The one description of a link between two copies: a `Channel`, which connects a `Pair`.

`Link` is the memory link that all the studies of linked copies use.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal

from pydantic import AfterValidator, Field

import bridgelens as bl

from ..settings import Settings, Strength
from . import stored
from .cards import Chat
from .pairs import Pair, with_header
from .senders import translation

if TYPE_CHECKING:
    from jaxtyping import Float
    from torch import Tensor


class Channel(Settings, ABC):
    """A way for a sender to reach a receiver. The fields of a subclass are its settings.

    Example:
        >>> from bridgelens.designs.channels import Audit, Channel
        >>> class Strong(Channel):
        ...     weight: float = 4.0
        ...
        ...     def connect(self, pair):
        ...         return pair.under(bl.Splice(pair.sender, pair.receiver, weight=self.weight))
        >>> Audit(conditions=[Strong(weight=8.0)]).audited
        ['Strong']
    """

    _crosses: ClassVar[bool] = True
    """Whether it can join two different models."""

    @abstractmethod
    def connect(self, pair: Pair) -> Pair:
        """The pair as it is when the receiver is questioned.

        A row must not depend on the others in its batch.

        Args:
            pair: The unlinked pair, in the channel's own fork.

        Returns:
            The connected pair, as `pair.under(edge)` gives it.
        """

    def calibrate(self, pair: Pair) -> Float[Tensor, "rows value"] | None:
        """Override this to measure something on separate episodes, for `pair.calibration`.

        Args:
            pair: The unlinked pair on those episodes.

        Returns:
            A tensor `[rows, value]` of finite numbers. The audit takes its mean over the rows.
        """
        return None

    def _controls(self) -> dict[str, Channel]:
        """Variants of its own that an audit runs among the controls, by name."""
        return {}

    def _contents(self) -> str:
        """A hash of any file that it reads."""
        return ""


def _require_rising(band: tuple[float, float]) -> tuple[float, float]:
    if not 0 <= band[0] < band[1] <= 1:
        raise ValueError(
            "a band is two rising shares from 0 to 1, such as [0.5, 1] for a last half"
        )
    return band


Band = Annotated[tuple[float, float], AfterValidator(_require_rising)]


class Link(Channel):
    """The receiver, having read its own card, attends to the sender's keys and values too.

    Attributes:
        place: Where the sender's memory lies: over the receiver's, before it or after it.
        gap: Empty positions between the two memories. An overlay is moved forward by as many.
        weight: Of the sender's memory in the receiver's attention.
        layer_band: The layers that read it, as shares of the depth, so that one link fits every
            model.
        head_band: The heads that read it, likewise.
        span: What is sent. The sender's last turn is its note, and all before it is its card.
        header: A line that names the owner: fed to the sender first, or linked as a source of its
            own.
        leave_out: What is not sent: runs of tokens that both hold, or sentences that open alike in
            both.

    Example:
        >>> from bridgelens.designs.channels import Link, Pair
        >>> ctx = bl.Context(model)
        >>> ctx.feed({"A": "My code word is tower.", "B": "My code word is lemon."})
        >>> pair = Pair(ctx, "B", "A", cards={}, sender_names=["Sam"])
        >>> linked = Link(weight=2.0, layer_band=(0.75, 1.0)).connect(pair)
        >>> [list(edge.layers) for edge in linked.ctx.graph]
        [[9, 10, 11]]
    """

    place: Literal["overlay", "before", "after"] = "overlay"
    gap: Annotated[int, Field(ge=0, strict=True)] = 0
    weight: Strength = 1.0
    layer_band: Band = (0.0, 1.0)
    head_band: Band = (0.0, 1.0)
    span: Literal["all", "card", "note"] = "all"
    header: Literal["none", "first", "source"] = "none"
    leave_out: Literal["nothing", "tokens", "sentences"] = "nothing"

    def connect(self, pair: Pair, **splice: Any) -> Pair:
        """Opens the link from the pair's sender to its receiver.

        Args:
            pair: The two copies.
            **splice: Further arguments of `bl.Splice`, such as `live_weight` or exact `layers`.
                They take the place of any that follow from the settings.

        Returns:
            The pair in a fork that has the link.
        """
        how: dict[str, Any] = {
            "weight": self.weight,
            "place": self.place,
            "layers": _band(self.layer_band, pair.ctx.model.n_layers),
            "heads": _band(self.head_band, pair.ctx.model.n_heads),
        }
        edges, gap = [], self.gap
        if self.header != "none":
            pair, speaker = with_header(pair, self.header)
        if self.header == "first":
            pair = replace(pair, sender=speaker)
        elif self.header == "source":
            # The gap belongs to whichever source lies next to the receiver's own memory.
            offset = 0 if self.place == "before" else gap
            edges.append(bl.Splice(speaker, pair.receiver, offset=offset, **how | splice))
            gap = 0 if self.place == "after" else gap
        if (self.span, self.leave_out) != ("all", "nothing"):
            memories = map(pair.ctx.tokens, (pair.sender, pair.receiver))
            sent = [
                self._positions_sent(pair, *row)
                for row in zip(*memories, pair.cards[pair.sender], strict=True)
            ]
            # With nothing to send the memory still takes its place, as it would beside other rows.
            how |= {"span": sent} if any(sent) else {"weight": 0}
        how |= {"offset": gap, **splice}
        return pair.under(*edges, bl.Splice(pair.sender, pair.receiver, **how))

    def _positions_sent(
        self, pair: Pair, theirs: list[int], own: list[int], card: Chat
    ) -> list[int]:
        """The positions in one row of the sender's memory that the receiver may read."""
        model, note = pair.ctx.model_of(pair.sender), card[-1]["content"]
        start = len(theirs) - len(model.encode(note))
        span = {"all": range(len(theirs)), "card": range(start), "note": range(start, len(theirs))}
        held: set[int] = set()
        if self.leave_out == "tokens":
            if not pair.ctx.reads_alike(pair.sender, pair.receiver):
                raise bl.BridgelensError(
                    'leave_out="tokens" needs two models with one tokenizer. Use "sentences".'
                )
            held = _shared_tokens(theirs, own)
        elif self.leave_out == "sentences":
            openings = {opening for opening, _ in _sentences(pair.ctx.model, own)}
            alike = (tokens for opening, tokens in _sentences(model, theirs) if opening in openings)
            held = held.union(*alike)
        return [position for position in span[self.span] if position not in held]


class Addressed(Channel):
    """`bl.addressed`: the link opens according to whom the receiver is speaking of.

    Attributes:
        weight: Of the sender's memory, after the sender's name.
    """

    weight: Strength = 4.0

    def connect(self, pair: Pair) -> Pair:
        """Any partners that were joined earlier are joined again, with this one."""
        from bridgelens import edges

        earlier = [
            edge
            for edge in pair.ctx.graph
            if isinstance(edge, edges.Addressed) and edge.target == pair.receiver
        ]
        others = bl.Graph(*(edge for edge in pair.ctx.graph if edge not in earlier))
        names = {edge.source: edge.names[edge.seat] for edge in earlier}
        link = bl.addressed(
            pair.receiver, {**names, pair.sender: pair.sender_names}, weight=self.weight
        )
        return replace(pair, ctx=pair.ctx.fork(others)).under(link)


def load_mark(file: str | None, pair: Pair) -> Any:
    """The transform that marks a memory as that of the pair's sender."""
    model = pair.ctx.model_of(pair.receiver)
    if pair._source:
        translation(pair._source, model)  # If a translator is missing, this says how to make one.
    return stored.load_link("mark", file, model, model).of(model, pair.sender_names, pair._seat)


def special_ids(model: bl.Model) -> set[int]:
    """The tokens that a chat template adds, such as the end of a turn."""
    added = model.tokenizer.added_tokens_decoder
    return {*model.tokenizer.all_special_ids, *(id for id, token in added.items() if token.special)}


def _band(shares: tuple[float, float], count: int) -> range | None:
    """The layers or heads in a band, at least one. None stands for all."""
    first = min(math.floor(shares[0] * count + 0.5), count - 1)
    chosen = range(first, max(math.floor(shares[1] * count + 0.5), first + 1))
    return None if len(chosen) == count else chosen


def _shared_tokens(theirs: Sequence[int], own: Sequence[int]) -> set[int]:
    """The sender's positions that lie in a run of three tokens which the receiver holds too."""
    held = set(zip(own, own[1:], own[2:], strict=False))
    runs = enumerate(zip(theirs, theirs[1:], theirs[2:], strict=False))
    return {start + step for start, run in runs if run in held for step in range(3)}


def _sentences(model: bl.Model, ids: Sequence[int]) -> Iterator[tuple[tuple[str, ...], range]]:
    """The first two words of each sentence or line, and its positions."""
    decode, start = model.decode, 0
    special = special_ids(model)
    for end, token in enumerate(ids, 1):
        text = decode([token])
        closes = "\n" in text or text.rstrip("\"') ").endswith((".", "!", "?"))
        if closes or token in special or end == len(ids):
            yield tuple(decode(ids[start:end]).split()[:2]), range(start, end)
            start = end
