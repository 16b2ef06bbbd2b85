"""A batch of episodes on a model: what each copy reads, and what the receiver is asked.

The receiver is the agent "A". Each kind of partner is an agent of its own, such as "B".
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property

import bridgelens as bl

from ..study import require_chat
from .cards import Chat, RenderedEpisode, Vocabulary
from .episodes import Episode
from .pairs import Pair
from .questions import Asked
from .senders import Source
from .trials import Row, by_episode
from .wordings import WORDINGS, Fact, Materials

_NAME_AS_WORD = "Will"


def agent_of(partner: str) -> str:
    """The agent that holds the card of a kind of partner."""
    return "B" if partner == "original" else f"B-{partner}"


class Batch:
    """Episodes in words, one to a row. Nothing runs on the model until `start`."""

    def __init__(
        self,
        model: bl.Model,
        episodes: Sequence[Episode],
        materials: Materials | None = None,
        source: Source | None = None,
    ) -> None:
        require_chat(model)
        self.model, self.episodes, self.source = model, episodes, source or Source(model)
        self.materials = materials or Materials()
        self.wording = WORDINGS[self.materials.wording]
        self.vocabulary = Vocabulary.of(model.encode, code_names=self.materials.faithful)
        self._views: dict[str, list[RenderedEpisode]] = {}
        self.views = self.views_of("A")

    @cached_property
    def facts(self) -> list[Fact]:
        """The fact that each episode's original partner holds."""
        return [self.wording.facts(episode)[1] for episode in self.episodes]

    def views_of(self, agent: str) -> list[RenderedEpisode]:
        """Each episode as an agent sees it."""
        if agent not in self._views:
            self._views[agent] = [self._render(episode, agent) for episode in self.episodes]
        return self._views[agent]

    def _render(self, episode: Episode, agent: str) -> RenderedEpisode:
        if agent == "B-swapped":
            episode = episode.swapped()
        elif agent == "B-other-episode":
            faithful = self.materials.faithful
            episode = episode.elsewhere_with_unused() if faithful else episode.elsewhere()
        view = self.vocabulary.render(episode.mirrored() if _sends(agent) else episode)
        rules = self.materials.of(episode).rules
        view = replace(view, rules=tuple(rules[n] for n in view.episode.rules))
        if not self.materials.hard:
            return view
        if _sends(agent):
            return replace(view, name=_NAME_AS_WORD)
        return replace(view, partner=_NAME_AS_WORD)

    def cards(self, agent: str) -> list[Chat]:
        """What an agent reads in each episode: the system prompt, its card and its note."""
        return [
            self.materials.of(view.episode).card(
                view,
                self.wording.facts(view.episode)[_sends(agent)],
                reworded=_sends(agent) and self.materials.is_reworded(view.episode),
            )
            for view in self.views_of(agent)
        ]

    def read(self, ctx: bl.Context, cards: Mapping[str, Sequence[Chat]]) -> None:
        """Feeds each agent its cards under the label "card", and their last turns under "note"."""
        for label, part in (("card", slice(-1)), ("note", slice(-1, None))):
            chats = {agent: [chat[part] for chat in rows] for agent, rows in cards.items()}
            ctx.feed(chats, label=label)

    def start(self, cards: Mapping[str, Sequence[Chat]]) -> Pair:
        """The unlinked pair of "A" and "B", in a new context where each agent has read its cards.

        Every agent but "A" runs on the sender's model, as does any agent that later reads a
        header for one of them.
        """
        senders = [agent for agent in cards if agent != "A"]
        names = (name + end for name in senders for end in ("", "-header-first", "-header-source"))
        ctx = bl.Context({"*": self.model} | dict.fromkeys(names, self.source.model))
        self.read(ctx, cards)
        partners = [view.partner for view in self.views]
        return Pair(ctx, "B", "A", cards, partners, _source=self.source)

    def start_with(self, *senders: str) -> Pair:
        """As `start`, for the receiver and these agents on their usual cards."""
        return self.start({agent: self.cards(agent) for agent in ("A", *senders)})

    @cached_property
    def pair(self) -> Pair:
        """The unlinked receiver and its original partner."""
        return self.start_with("B")

    def turn_round(self, pair: Pair) -> Pair:
        """The pair with its partner as the receiver, and "A" as the sender."""
        names = [view.name for view in self.views]
        return replace(pair, sender=pair.receiver, receiver=pair.sender, sender_names=names)

    def connect_back(self, pair: Pair, connect: Callable[[Pair], Pair]) -> Pair:
        """The pair with a further link, through which the partner reads the receiver."""
        return replace(pair, ctx=connect(self.turn_round(pair)).ctx)

    def pose(self, question: str, agent: str = "A") -> list[Asked]:
        """A question as each episode puts it to an agent."""
        held = zip(self.views_of(agent), self.facts, strict=True)
        return [self.materials.of(v.episode).question(question, v, fact) for v, fact in held]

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


def _sends(agent: str) -> bool:
    """Whether an agent sees an episode from the partner's side."""
    return agent not in ("A", "B-identical")
