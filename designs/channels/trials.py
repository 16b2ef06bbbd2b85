"""Each channel as a condition, with one partner or three, and the calibration that some need."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field, replace
from itertools import chain
from statistics import fmean
from typing import TYPE_CHECKING, Any

import bridgelens as bl

from ..linked.batch import Batch, agent_of
from ..linked.config import BASELINE
from ..linked.episodes import Episode
from ..linked.links import Channel, Link
from ..linked.pairs import Pair, with_header
from ..linked.senders import Sender, source
from ..linked.trials import Condition, OpenReport, Row, by_episode, run
from ..linked.wordings import Materials
from ..study import Artifact
from .materials import AMONG_THREE, Team

if TYPE_CHECKING:
    from pandas import DataFrame

_REFLECTION = OpenReport(32, "Sum up the main points in a few words.", "reflection")
_THREE = ("B", "C", "D")


@dataclass(frozen=True)
class AuditItem:
    episode: Episode
    code: str = ""
    """Stands for the code of users' channels: rows that other code made are not this item's."""


@dataclass(frozen=True)
class Trials:
    """Channels on some materials. Each method makes the rows of one kind of stage.

    Attributes:
        channels: By name.
        questions: What the receiver is asked.
        materials: The cards.
        sender: The partner's model, if it is not the receiver's.
        partners: The kinds of partner that each channel is run with.
        variants: Further channels, which are run with the original partner.
    """

    channels: Mapping[str, Channel]
    questions: Sequence[str]
    materials: Materials
    sender: Sender | None = None
    partners: Sequence[str] = ("original",)
    variants: Mapping[str, Channel] = field(default_factory=dict)

    def episode_rows(
        self, model: bl.Model, items: Sequence[AuditItem], fitted: Mapping[str, Artifact]
    ) -> list[Row]:
        batch = self._batch(model, items, fitted)
        arms = [(*named, partner) for named in self.channels.items() for partner in self.partners]
        arms += [(*named, "original") for named in self.variants.items()]
        asked = [_REFLECTION if q == "reflection" else batch.pose(q) for q in self.questions]
        facts = [
            {"own_rule": v.rules[0], "partner_rule": v.rules[1], "partner_word": v.words[1]}
            for v in batch.views
            if "reflection" in self.questions
        ]

        def conditions() -> Iterator[Condition]:
            pair = batch.start_with(*dict.fromkeys(agent_of(partner) for *_, partner in arms))
            for name, channel, partner in arms:
                pair = replace(pair, sender=agent_of(partner))
                if isinstance(channel, Link) and channel.header != "none":
                    pair, _ = with_header(pair, channel.header)  # It is read once for all links.
                condition = name if partner == "original" else f"{name}-{partner}"
                yield Condition(
                    condition, _connect(name, channel, pair, fitted), asked, facts=facts
                )

        return run(batch.episodes, conditions())

    def crowd_rows(
        self, model: bl.Model, items: Sequence[AuditItem], fitted: Mapping[str, Artifact]
    ) -> list[Row]:
        """With no link, only the receiver's own rule is asked for."""
        crowd = Crowd(batch := self._batch(model, items, fitted))
        unlinked = Condition(BASELINE + AMONG_THREE, crowd.pair, crowd.asked[:1])
        linked = (crowd.under(name, channel, fitted) for name, channel in self.channels.items())
        return run(batch.episodes, chain([unlinked], linked))

    def calibration_rows(
        self, model: bl.Model, items: Sequence[AuditItem], fitted: Mapping[str, Artifact]
    ) -> list[Row]:
        pair, rows = self._batch(model, items, fitted).pair, []
        for name, channel in self.channels.items():
            found: Any = channel.calibrate(_copy(pair))
            if (
                getattr(found, "ndim", 0) != 2
                or len(found) != len(items)
                or not found.isfinite().all()
            ):
                raise bl.BridgelensError(
                    f"{type(channel).__name__}.calibrate must return a tensor [rows, value] of "
                    f"finite numbers, not {found!r:.80}."
                )
            for item, values in zip(items, found.float().tolist(), strict=True):
                rows.append({"episode": item.episode.number, "condition": name, "values": values})
        return by_episode(rows)

    def _batch(
        self, model: bl.Model, items: Sequence[AuditItem], fitted: Mapping[str, Artifact]
    ) -> Batch:
        episodes = [item.episode for item in items]
        return Batch(model, episodes, self.materials, source(self.sender, model, fitted))


class Crowd:
    """A batch in which a receiver and three partners have read their cards."""

    def __init__(self, batch: Batch) -> None:
        teams = [Team(batch, episode) for episode in batch.episodes]
        self._names = [[team.views[1 + seat].name for team in teams] for seat in range(3)]
        agents = enumerate(("A", *_THREE))
        self.pair = batch.start({agent: [team.card(n) for team in teams] for n, agent in agents})
        self.asked = [[team.rule_question(member) for team in teams] for member in range(4)]
        self.asked += [
            [team.fact_question(n) for team in teams] for n in range(len(teams[0].facts))
        ]

    def under(self, name: str, channel: Channel, fitted: Mapping[str, Artifact]) -> Condition:
        """The condition in which a channel has joined the partners one after another."""
        pair = self.pair
        for seat, (partner, names) in enumerate(zip(_THREE, self._names, strict=True)):
            pair = replace(pair, sender=partner, sender_names=names, _seat=seat)
            if (pair := _connect(name, channel, pair, fitted)).receiver != "A":
                raise bl.BridgelensError(
                    f"{name} restarts its receiver, which would drop the partners before. "
                    "Take it out of `crowd`."
                )
        return Condition(name + AMONG_THREE, pair, self.asked)


def calibrate(rows: DataFrame, fitted: Mapping[str, Artifact]) -> Artifact:
    """The mean of each channel's calibration rows."""
    by_name = rows.groupby("condition")["values"]
    return Artifact(data={name: list(map(fmean, zip(*v, strict=True))) for name, v in by_name})


def _connect(name: str, channel: Channel, pair: Pair, fitted: Mapping[str, Artifact]) -> Pair:
    means = fitted["calibration"].data if "calibration" in fitted else {}
    linked = channel.connect(_copy(pair, means.get(name, ())))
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
    return linked


def _copy(pair: Pair, calibration: Sequence[float] = ()) -> Pair:
    """The pair for one channel, which can do to it what it likes."""
    return replace(
        pair.under(),
        cards=deepcopy(pair.cards),
        sender_names=list(pair.sender_names),
        calibration=tuple(calibration),
    )
