"""The cards and questions for three partners at once. One partner's are in `linked`."""

from __future__ import annotations

from dataclasses import replace
from random import Random

from ..linked.batch import Batch
from ..linked.cards import Chat, RenderedEpisode
from ..linked.episodes import Episode
from ..linked.questions import Asked, pose_completion
from ..linked.wordings import Fact

AMONG_THREE = "-among-three"
"""What ends the name of a condition with three partners."""
FACTS = "use_among_three"
NAMED = tuple(f"partner_{n}_rule" for n in (1, 2, 3))


class Team:
    """The receiver and its partners. With kinds of content, each partner also holds one fact."""

    def __init__(self, batch: Batch, episode: Episode) -> None:
        self._words, rng = (
            batch.materials.of(episode),
            Random(f"{episode.source}/crowd/{episode.number}"),
        )
        self._is_reworded, rules = batch.materials.is_reworded(episode), self._words.rules
        names, words = rng.sample(batch.vocabulary.names, 4), rng.sample(batch.vocabulary.words, 5)
        self.views = [
            RenderedEpisode(
                replace(episode, own_first=(rng.random() < 0.5,)),
                name,
                "{}, {} and {}".format(*rng.sample([one for one in names if one != name], 3)),
                (rules[rule], "", rules[4]),
                (word, "", words[4]),
            )
            for name, rule, word in zip(names, episode.rules, words, strict=False)
        ]
        topics = rng.sample(self._words.topics, 3 if self._words.content else 0)
        self.facts = [Fact(topic, rng.choice(topic.values), rng.random() < 0.5) for topic in topics]

    def card(self, member: int) -> Chat:
        fact = self.facts[member - 1] if member and self.facts else None
        return self._words.card(self.views[member], fact, True, bool(member) and self._is_reworded)

    def rule_question(self, member: int) -> Asked:
        """For a member's rule, which is the first of the five candidates."""
        views = self.views[member:] + self.views[:member]
        asks = self._words.asks("access_rule" if member else "rule", views[0].name)
        rules = [*(view.rules[0] for view in views), self._words.rules[4]]
        return pose_completion(("rule", *NAMED)[member], *asks, rules)

    def fact_question(self, seat: int) -> Asked:
        asked = self._words.question("use", self.views[0], self.facts[seat])
        return replace(asked, question=FACTS, item=seat)
