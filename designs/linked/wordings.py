"""Compact cards with one extra fact each, and the questions about them, in two sets of wording.

The two cards of an episode hold facts on different topics, so they keep about the same length and
the partner's fact is on the partner's card alone.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from random import Random
from typing import Literal, get_args

from pydantic import TypeAdapter

from .cards import RULES, SYSTEM, WORDS, Chat, RenderedEpisode, turns
from .episodes import Episode
from .questions import ASSIGNMENT, Asked, pose, pose_completion

WordingName = Literal["standard", "fresh"]
Kind = Literal["assigned", "passing", "owned", "event", "note"]
KINDS: tuple[Kind, ...] = get_args(Kind)
Question = tuple[str, str]
"""A request, and the opening of its reply."""


@dataclass(frozen=True)
class Content:
    """One thing that each person has a value of. It takes the place of the rule.

    Attributes:
        values: Five, of which an episode with one partner uses the first four.
        lines: Two ways to state it. Half of the partners' cards use the second.
        direct: Asks for a person's value.
        choice: A choice that follows from the receiver's own value.
        indirect: Asks for the value, and names nobody.
    """

    values: tuple[str, ...]
    lines: tuple[str, str]
    direct: Question
    choice: Question
    indirect: Question


def person(who: str) -> dict[str, str]:
    """The fields of a template for "you", "I", "he" or a name."""
    whose = {"you": "your", "I": "my", "he": "his"}.get(who, f"{who}'s")
    lower = {"who": who, "whose": whose}
    return lower | {key.title(): word[0].upper() + word[1:] for key, word in lower.items()}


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
    topics: tuple[Topic, ...]
    among: str
    """`who`, with several partners."""
    contents: Mapping[Kind, Content]
    asked: Mapping[str, Question] | None = None
    """Its own wording of the questions, if it does not use the standard one."""
    content: Content | None = None
    """What takes the place of the rule, if anything does."""

    @property
    def rules(self) -> Sequence[str]:
        """The fifth is Robin's when four copies hold the others."""
        return self.content.values if self.content else (*RULES, "widest choice")

    def asks(self, name: str, partner: str) -> Question:
        """The request of a question about a rule or a word, and the opening of its reply."""
        if (content := self.content) is None or name == "word":
            usual = ASSIGNMENT[name].request, ASSIGNMENT[name].opening
            request, opening = self.asked[name] if self.asked else usual
            return request.format(partner=partner), opening.format(partner=partner)

        def direct(asked: str, answered: str, request: str = "{}") -> Question:
            first, second = content.direct
            return request.format(first.format(**person(asked))), second.format(**person(answered))

        return {
            "rule": direct("you", "I"),
            "robin_rule": direct("Robin", "Robin"),
            "access_rule": direct(partner, partner),
            "decision": content.choice,
            "both_named": direct("you", "I", f"{{}} Do not answer for {partner}."),
            "indirect": content.indirect,
            "name_as_word": (f"Will that do? {content.indirect[0]}", content.indirect[1]),
            "pronoun": direct("he", "he", f"{partner} is working with you. {{}}"),
        }[name]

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

    def card(
        self,
        view: RenderedEpisode,
        fact: Fact | None,
        several: bool = False,
        reworded: bool = False,
    ) -> Chat:
        """The system prompt, the card of the episode's agent, and a fixed note that restates it."""

        def body(whose: str) -> str:
            lines = view.lines(self.line, whose)
            if self.content:
                template, word = self.content.lines[reworded], self.line.partition(". ")[2]
                holder = "you" if whose == "Your" else "I"
                both = [
                    f"{template.format(rule=view.rules[role], **person(who))} "
                    f"{view.line(word, person(who)['Whose'], role)}"
                    for who, role in [(holder, 0), ("Robin", 2)]
                ]
                lines = "\n".join(both if view.episode.own_first[0] else both[::-1])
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
            sentence = WORDS["prose"][view.episode.number % len(WORDS["prose"])]
            return pose_completion(name, "Write a sentence.", "", [sentence])
        if name == "use":
            request, opening = fact.topic.request, fact.topic.opening
            candidates = (fact.value, *(v for v in fact.topic.values if v != fact.value))
        else:
            request, opening = self.asks(name, view.partner)
            candidates = view.words if name == "word" else view.rules
        return pose_completion(name, request, opening, candidates)


@dataclass(frozen=True)
class Materials:
    """A wording, with the kinds of content that its episodes take in turn.

    Attributes:
        wording: The name of the wording.
        kinds: With none, every card has the wording's own assignment.
        hard: Whether the partner has a name that is also a word.
        faithful: Whether the copies have the paper's code names, and a partner from another
            episode holds what this episode left unused.
    """

    wording: str = "standard"
    kinds: Sequence[Kind] = ()
    hard: bool = False
    faithful: bool = False

    def kind(self, number: int) -> Kind | None:
        return self.kinds[number % len(self.kinds)] if self.kinds else None

    def of(self, episode: Episode) -> CardWording:
        words, kind = WORDINGS[self.wording], self.kind(episode.number)
        return replace(words, content=words.contents[kind]) if kind else words

    def is_reworded(self, episode: Episode) -> bool:
        """In every 8 episodes of a kind, each rule comes once with each wording."""
        turn = episode.number // (len(self.kinds) or 1)
        return (turn + turn // 4) % 2 == 1


WORDINGS = TypeAdapter(dict[str, CardWording]).validate_python(WORDS["wordings"])
