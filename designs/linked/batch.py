"""A batch of episodes on compact cards: what each copy reads, and what the receiver is asked."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

import bridgelens as bl

from ..study import require_chat
from .cards import Chat, Vocabulary
from .episodes import Episode
from .pairs import Pair, context
from .questions import Asked
from .senders import Source
from .trials import Row, by_episode
from .wordings import WORDINGS

PARTNERS = {"original": "B", "other-episode": "B-other-episode", "identical": "B-identical"}
"""The agent that holds each kind of partner's card. The receiver is "A"."""


def read(ctx: bl.Context, cards: Mapping[str, Sequence[Chat]]) -> None:
    """Feeds each agent its cards under the label "card", and their last turns under "note"."""
    ctx.feed({agent: [chat[:-1] for chat in rows] for agent, rows in cards.items()}, label="card")
    ctx.feed({agent: [chat[-1:] for chat in rows] for agent, rows in cards.items()}, label="note")


class Batch:
    """Episodes in words. Nothing runs on the model until `pairs`."""

    def __init__(
        self,
        model: bl.Model,
        episodes: Sequence[Episode],
        wording: str = "standard",
        source: Source | None = None,
    ) -> None:
        require_chat(model)
        self.source = source or Source(model)
        self.model, self.episodes, self.wording = model, episodes, WORDINGS[wording]
        self.vocabulary = Vocabulary.of(model.encode)
        self.views = [self.vocabulary.render(episode) for episode in episodes]
        self.facts = [self.wording.facts(episode) for episode in episodes]

    def cards(self, partner: str | None = None) -> list[Chat]:
        """The cards of a kind of partner, or else the receiver's."""
        sends = partner not in (None, "identical")
        episodes = [e.elsewhere() if partner == "other-episode" else e for e in self.episodes]
        return [
            self.wording.card(
                self.vocabulary.render(episode.mirrored() if sends else episode),
                self.wording.facts(episode)[sends],
            )
            for episode in episodes
        ]

    def pairs(self, *partners: str) -> dict[str, Pair]:
        """The unlinked receiver with each kind of partner, all in one context."""
        cards = {"A": self.cards()} | {PARTNERS[kind]: self.cards(kind) for kind in partners}
        ctx = context(self.model, self.source, PARTNERS.values())
        read(ctx, cards)
        names = [view.partner for view in self.views]
        senders = {kind: PARTNERS[kind] for kind in partners}
        return {
            kind: Pair(
                ctx,
                sender,
                "A",
                {name: cards[name] for name in ("A", sender)},
                names,
                _source=self.source,
            )
            for kind, sender in senders.items()
        }

    def asked(self, question: str) -> list[Asked]:
        return [
            self.wording.question(question, view, theirs)
            for view, (_, theirs) in zip(self.views, self.facts, strict=True)
        ]

    def with_facts(self, rows: Iterable[Row]) -> list[Row]:
        """The rows by episode, each with what the keyword rules look for."""
        facts = {
            view.episode.number: {
                "partner_name": view.partner,
                "own_word": view.words[0],
                "partner_word": view.words[1],
                "unused_word": view.words[3],
            }
            for view in self.views
        }
        return [row | facts[row["episode"]] for row in by_episode(rows)]
