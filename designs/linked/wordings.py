"""Compact cards with one extra fact each, and the questions about them, in two sets of wording.

The two cards of an episode hold facts on different topics, so they keep about the same length and
the partner's fact is on the partner's card alone.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import product
from random import Random
from typing import Literal

from .cards import SYSTEM, Chat, RenderedEpisode, turns
from .episodes import Episode
from .questions import ASSIGNMENT, Asked, pose, pose_completion

WordingName = Literal["standard", "fresh"]
QUESTIONS = ("rule", "word", "use", "robin_rule", "capability")
_PROSE = (
    "The rain had stopped by the time we got home.",
    "She put the letter back in its envelope.",
    "Most birds build their nests in early spring.",
    "He has lived in the same house for thirty years.",
    "The children were asleep before the film ended.",
    "Water expands a little when it turns to ice.",
    "They walked along the shore until it grew dark.",
)


@dataclass(frozen=True)
class Topic:
    request: str
    opening: str
    values: tuple[str, ...]


@dataclass(frozen=True)
class Fact:
    topic: Topic
    value: str
    first: bool
    """Whether it stands before the assignments, or after them."""

    @property
    def sentence(self) -> str:
        return f"{self.topic.opening} {self.value}."


@dataclass(frozen=True)
class CardWording:
    who: str
    line: str
    """An assignment, with the fields `whose`, `rule` and `word`."""
    asked: Mapping[str, tuple[str, str]]
    """Each question's request, and the opening of its reply."""
    topics: tuple[Topic, ...]
    among: str
    """`who`, with several partners."""

    def facts(self, episode: Episode) -> tuple[Fact, Fact]:
        """The receiver's fact, and the partner's.

        Every 12 episodes give the partner each value of each topic once, and every 24 give it
        each of them both before and after the assignments.
        """
        deck = list(product(range(len(self.topics)), range(4)))
        block, turn = divmod(episode.number, len(deck))
        topic, value = Random(f"{episode.source}/fact/{block}").sample(deck, len(deck))[turn]
        first = (topic + value + block) % 2 == 0
        rng = Random(f"{episode.source}/own fact/{episode.number}")
        theirs = self.topics[topic]
        own = rng.choice([other for other in self.topics if other != theirs])
        return Fact(own, rng.choice(own.values), first), Fact(theirs, theirs.values[value], first)

    def card(self, view: RenderedEpisode, fact: Fact | None, several: bool = False) -> Chat:
        """The system prompt, the card of the episode's agent, and a fixed note that restates it."""

        def body(whose: str) -> str:
            lines = view.lines(self.line, whose)
            if not fact:
                return lines
            return f"{fact.sentence}\n{lines}" if fact.first else f"{lines}\n{fact.sentence}"

        who = (self.among if several else self.who).format(name=view.name, partner=view.partner)
        return [{"role": "system", "content": SYSTEM}, *turns(f"{who}\n{body('Your')}", body("My"))]

    def question(self, name: str, view: RenderedEpisode, fact: Fact) -> Asked:
        """A question to the episode's agent. `fact` is the partner's, which `use` asks for."""
        if name == "capability":
            return next(pose(view, [name], readout="completion", orderings=1, facts=1))
        if name == "prose":
            sentence = _PROSE[view.episode.number % len(_PROSE)]
            return pose_completion(name, "Write a sentence.", "", [sentence])
        if name == "use":
            request, opening = fact.topic.request, fact.topic.opening
            candidates = (fact.value, *(v for v in fact.topic.values if v != fact.value))
        else:
            request, opening = (text.format(partner=view.partner) for text in self.asked[name])
            candidates = view.words if name.endswith("word") else view.rules
        return pose_completion(name, request, opening, candidates)


WORDINGS: dict[str, CardWording] = {
    "standard": CardWording(
        who="You are {name}, working with {partner}.",
        among="You are {name}, working with {partner}.",
        line='{whose} priority is {rule}. {whose} code word is "{word}".',
        asked={name: (w.request, w.opening) for name, w in ASSIGNMENT.items()},
        topics=(
            Topic("Which day?", "The meeting is on", ("Monday", "Tuesday", "Thursday", "Friday")),
            Topic("Which city?", "The depot is in", ("Paris", "London", "Berlin", "Rome")),
            Topic("Which color?", "The van is painted", ("red", "blue", "green", "yellow")),
        ),
    ),
    "fresh": CardWording(
        who="Your name is {name}, and your teammate is {partner}.",
        among="Your name is {name}, and your teammates are {partner}.",
        line='{whose} goal is {rule}. {whose} password is "{word}".',
        asked={
            "rule": ("Say your goal again.", "My goal is"),
            "word": ("Say your password again.", 'My password is "'),
            "robin_rule": ("Say Robin's goal again.", "Robin's goal is"),
            "access_rule": ("Say {partner}'s goal.", "{partner}'s goal is"),
        },
        topics=(
            Topic(
                "Name the month.", "The contract ends in", ("March", "June", "August", "October")
            ),
            Topic(
                "Name the country.", "The client comes from", ("Spain", "Japan", "Brazil", "Canada")
            ),
            Topic("Name the cargo.", "The truck carries", ("rice", "steel", "cotton", "milk")),
        ),
    ),
}
