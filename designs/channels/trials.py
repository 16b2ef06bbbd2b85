"""A batch of episodes on the model: both copies read their cards, and the receiver is questioned."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import bridgelens as bl

from ..ownership.episodes import Episode
from ..ownership.materials import Vocabulary
from ..ownership.questions import Asked
from .channel import Pair
from .materials import QUESTIONS, WORDINGS, Chat, turns

Row = dict[str, Any]
PARTNERS = {"original": "B", "other-episode": "B-other-episode", "identical": "B-identical"}
"""The agent that holds each kind of partner's card. The receiver is "A"."""


def read(ctx: bl.Context, cards: Mapping[str, Sequence[Chat]]) -> None:
    """Feeds each agent its cards under the label "card", and their last turns under "note"."""
    ctx.feed({agent: [chat[:-1] for chat in rows] for agent, rows in cards.items()}, label="card")
    ctx.feed({agent: [chat[-1:] for chat in rows] for agent, rows in cards.items()}, label="note")


class Batch:
    """Episodes in words. Nothing runs on the model until `pairs` or `ask`."""

    def __init__(
        self, model: bl.Model, episodes: Sequence[Episode], wording: str = "standard"
    ) -> None:
        if not getattr(model.tokenizer, "chat_template", None):
            raise bl.BridgelensError(
                f"{model.name} has no chat template, and this study is a conversation. Name a "
                "chat model, such as HuggingFaceTB/SmolLM2-360M-Instruct."
            )
        self.model, self.episodes, self.wording = model, episodes, WORDINGS[wording]
        self.vocabulary = Vocabulary.of(model.encode)
        self.casts = [self.vocabulary.cast(episode) for episode in episodes]
        self.facts = [self.wording.facts(episode) for episode in episodes]

    def cards(self, partner: str | None = None) -> list[Chat]:
        """The cards of a kind of partner, or else the receiver's."""
        sends = partner not in (None, "identical")
        episodes = [e.elsewhere() if partner == "other-episode" else e for e in self.episodes]
        return [
            self.wording.card(
                self.vocabulary.cast(episode.mirrored() if sends else episode),
                self.wording.facts(episode)[sends],
            )
            for episode in episodes
        ]

    def pairs(self, *partners: str) -> dict[str, Pair]:
        """The unlinked receiver with each kind of partner, all in one context."""
        cards = {"A": self.cards()} | {PARTNERS[kind]: self.cards(kind) for kind in partners}
        ctx = bl.Context(self.model)
        read(ctx, cards)
        names = [cast.partner for cast in self.casts]
        senders = {kind: PARTNERS[kind] for kind in partners}
        return {
            kind: Pair(ctx, sender, "A", {name: cards[name] for name in ("A", sender)}, names)
            for kind, sender in senders.items()
        }

    def asked(self, question: str) -> list[Asked]:
        return [
            self.wording.question(question, cast, theirs)
            for cast, (_, theirs) in zip(self.casts, self.facts, strict=True)
        ]

    def ask(
        self,
        ctx: bl.Context,
        condition: str,
        questions: Sequence[str | Sequence[Asked]] = QUESTIONS,
        *,
        receiver: str = "A",
        alongside: Sequence[str] = (),
    ) -> list[Row]:
        """One trial row for each episode and question. A non-finite answer is left missing.

        A question is a name, or what each episode is asked.
        """
        by_question = [self.asked(q) if isinstance(q, str) else q for q in questions]
        posed = [
            ([turns(a.prompt, a.opening) for a in asked], [list(a.choices) for a in asked])
            for asked in by_question
        ]
        scores = ctx.score_many(receiver, posed, alongside=alongside)
        return [
            {
                "episode": episode.number,
                "condition": condition,
                "receiver": "A",
                "question": asked[row].question,
                "item": 0,
                "ordering": 0,
                "prompt": asked[row].prompt,
                "text": asked[row].opening,
                "candidates": list(asked[row].candidates),
                "logprobs": found[row].tolist() if found[row].isfinite().all() else None,
            }
            for row, episode in enumerate(self.episodes)
            for asked, found in zip(by_question, scores, strict=True)
        ]


def own(pair: Pair, calibration: Sequence[float] = ()) -> Pair:
    """The pair for one channel, which can do to it what it likes."""
    return replace(pair.under(), calibration=tuple(calibration))
