"""A batch of episodes on the model: both copies read a card, and the receiver is questioned."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from itertools import product
from operator import itemgetter
from statistics import fmean
from typing import TYPE_CHECKING, Any

import bridgelens as bl

from ..ownership.episodes import Episode
from ..ownership.materials import Vocabulary
from ..ownership.questions import Asked
from ..study import Artifact, require_chat
from .channel import Channel, Pair
from .link import Link, headed
from .materials import QUESTIONS, WORDINGS, Chat, turns

if TYPE_CHECKING:
    from pandas import DataFrame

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
        require_chat(model)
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
    return replace(
        pair.under(),
        cards=deepcopy(pair.cards),
        sender_names=list(pair.sender_names),
        calibration=tuple(calibration),
    )


@dataclass(frozen=True)
class Item:
    episode: Episode
    code: str = ""
    """Stands for the code of users' channels: rows that other code made are not this item's."""


def episode_rows(
    channels: Mapping[str, Channel],
    partners: Sequence[str],
    model: bl.Model,
    items: Sequence[Item],
    fitted: Mapping[str, Artifact],
    *,
    wording: str,
    questions: Sequence[str],
) -> list[Row]:
    """The answers under each channel, from each kind of partner."""
    batch = Batch(model, [item.episode for item in items], wording)
    means = fitted["calibration"].data if "calibration" in fitted else {}
    pairs, rows = batch.pairs(*partners), []
    for (name, channel), partner in product(channels.items(), partners):
        if isinstance(channel, Link) and channel.header != "none":  # Read once for all links.
            pairs[partner], _ = headed(pairs[partner], channel.header)
        linked = channel.connect(own(pairs[partner], means.get(name, ())))
        if not isinstance(linked, Pair):
            raise bl.BridgelensError(
                f"{type(channel).__name__}.connect returned {linked!r:.80}. It must return a "
                "pair, as in `return pair.under(edge)`."
            )
        try:
            linked.ctx.tokens(linked.receiver)
        except bl.BridgelensError:
            raise bl.BridgelensError(
                f"{type(channel).__name__}.connect returned a receiver that has read nothing. "
                "After `restarted()`, call `read()`."
            ) from None
        condition = name if partner == "original" else f"{name}-{partner}"
        rows += batch.ask(linked.ctx, condition, questions, receiver=linked.receiver)
    return sorted(rows, key=itemgetter("episode"))


def calibration_rows(
    channels: Mapping[str, Channel],
    wording: str,
    model: bl.Model,
    items: Sequence[Item],
    fitted: Mapping[str, Artifact],
) -> list[Row]:
    batch = Batch(model, [item.episode for item in items], wording)
    pair, rows = batch.pairs("original")["original"], []
    for name, channel in channels.items():
        found: Any = channel.calibrate(own(pair))
        if getattr(found, "ndim", 0) != 2 or len(found) != len(items) or not found.isfinite().all():
            raise bl.BridgelensError(
                f"{type(channel).__name__}.calibrate must return a tensor [rows, value] of finite "
                f"numbers, not {found!r:.80}."
            )
        for item, values in zip(items, found.float().tolist(), strict=True):
            rows.append({"episode": item.episode.number, "condition": name, "values": values})
    return sorted(rows, key=itemgetter("episode"))


def calibrate(rows: DataFrame, fitted: Mapping[str, Artifact]) -> Artifact:
    """The mean of each channel's calibration rows."""
    by_name = rows.groupby("condition")["values"]
    return Artifact(data={name: list(map(fmean, zip(*v, strict=True))) for name, v in by_name})
