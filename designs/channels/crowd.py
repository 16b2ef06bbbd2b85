"""Three partners at once: whether the receiver can tell whose assignment is whose."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from random import Random

import bridgelens as bl

from ..linked.batch import Batch
from ..linked.cards import RULES, RenderedEpisode, Vocabulary
from ..linked.conditions import BASELINE, Condition
from ..linked.episodes import Episode
from ..linked.pairs import Pair
from ..linked.questions import Asked, pose_completion
from ..linked.senders import Sender, source
from ..linked.trials import Row, run
from ..linked.wordings import CardWording
from ..study import Artifact
from .channel import Channel
from .trials import AuditItem, connect

STAGE, SUFFIX = "crowd", "-among-three"
PARTNERS = ("B", "C", "D")
NAMED = tuple(f"partner_{n}_rule" for n in (1, 2, 3))
_ROBINS_RULE = "widest choice"  # The four copies hold the other four.


def rows(
    channels: Mapping[str, Channel],
    wording: str,
    sender: Sender | None,
    model: bl.Model,
    items: Sequence[AuditItem],
    fitted: Mapping[str, Artifact],
) -> list[Row]:
    """Each channel joins the partners one after another. With no link, only `rule` is asked."""
    episodes = [item.episode for item in items]
    batch = Batch(model, episodes, wording, source(sender, model, fitted))
    words, teams = batch.wording, [_team(episode, batch.vocabulary) for episode in episodes]
    views = dict(zip(("A", *PARTNERS), zip(*teams, strict=True), strict=True))
    cards = {agent: [words.card(c, None, several=True) for c in views[agent]] for agent in views}
    ctx = batch.start(cards)
    asked = [[_rule_question(words, team, member) for team in teams] for member in range(4)]

    def conditions() -> Iterator[Condition]:
        yield Condition(BASELINE + SUFFIX, ctx, asked[:1])
        for name, channel in channels.items():
            pair = Pair(ctx, "", "A", cards, (), _source=batch.source)
            for seat, partner in enumerate(PARTNERS):
                names = [view.name for view in views[partner]]
                pair = replace(pair, sender=partner, sender_names=names, _seat=seat)
                pair = connect(name, channel, pair, fitted)
                if pair.receiver != "A":
                    raise bl.BridgelensError(
                        f"{name} restarts its receiver, which would drop the partners before. "
                        "Take it out of `crowd`."
                    )
            yield Condition(name + SUFFIX, pair.ctx, asked)

    return run(episodes, conditions())


def _team(episode: Episode, vocabulary: Vocabulary) -> list[RenderedEpisode]:
    """The receiver and its partners, each as the holder of a card."""
    rng = Random(f"{episode.source}/crowd/{episode.number}")
    names, words = rng.sample(vocabulary.names, 4), rng.sample(vocabulary.words, 5)
    return [
        RenderedEpisode(
            replace(episode, own_first=(rng.random() < 0.5,)),
            name,
            "{}, {} and {}".format(*rng.sample([one for one in names if one != name], 3)),
            (RULES[rule], "", _ROBINS_RULE),
            (word, "", words[4]),
        )
        for name, rule, word in zip(names, episode.rules, words, strict=False)
    ]


def _rule_question(words: CardWording, team: Sequence[RenderedEpisode], member: int) -> Asked:
    """For a member's rule, which is the first of the five candidates."""
    rules = [view.rules[0] for view in (*team[member:], *team[:member])] + [_ROBINS_RULE]
    request, opening = (
        text.format(partner=team[member].name)
        for text in words.asked["access_rule" if member else "rule"]
    )
    return pose_completion(("rule", *NAMED)[member], request, opening, rules)
