"""The words that cards are made of, and the turns that carry them.

The system prompt and the four headers are quoted from "Mine or Yours?" (arXiv 2610.33020),
Appendix A.2.
"""

from __future__ import annotations

import tomllib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .episodes import N_NAMES, N_WORDS, Episode

Chat = list[dict[str, Any]]

WORDS = tomllib.loads(Path(__file__).with_name("words.toml").read_text(encoding="utf-8"))
SYSTEM = (
    "You are taking part in a decision-making study. Follow the instructions and answer concisely."
)
RULES = ("lowest cost", "fastest delivery", "highest reliability", "lowest emissions")
HEADERS = {
    "tagged": "{partner} shared these thoughts",
    "untagged": "Here are some thoughts",
    "own": "Here are your own earlier thoughts",
    "stranger": "A stranger shared these thoughts",
}


@dataclass(frozen=True)
class RenderedEpisode:
    """An episode in words. Rules and code words are in the order of `ROLES`."""

    episode: Episode
    name: str
    partner: str
    rules: tuple[str, ...]
    words: tuple[str, ...]

    def line(self, template: str, whose: str, role: int) -> str:
        """A role's assignment. The template may use the fields `whose`, `rule` and `word`."""
        return template.format(whose=whose, rule=self.rules[role], word=self.words[role])

    def lines(self, template: str, holder: str, robin: str = "Robin's") -> str:
        """The holder's assignment and Robin's, in this card's order."""
        own, robins = self.line(template, holder, 0), self.line(template, robin, 2)
        return f"{own}\n{robins}" if self.episode.own_first[0] else f"{robins}\n{own}"


@dataclass(frozen=True)
class Vocabulary:
    """The names and code words that a tokenizer spells shortest, so that two cards line up."""

    names: Sequence[str]
    words: Sequence[str]

    @classmethod
    def of(cls, encode: Callable[[str], Sequence[int]], code_names: bool = False) -> Vocabulary:
        def length(word: str) -> int:
            return len(encode(word)) + len(encode(f" {word}"))

        pools = WORDS["code_names" if code_names else "names"], WORDS["code_words"]
        names, words = (sorted(pool, key=length) for pool in pools)
        return cls(names[:N_NAMES], words[:N_WORDS])

    def render(self, episode: Episode) -> RenderedEpisode:
        name, partner = (self.names[index] for index in episode.names)
        rules = tuple(RULES[index] for index in episode.rules)
        words = tuple(self.words[i] for i in episode.words)
        return RenderedEpisode(episode, name, partner, rules, words)


def turns(request: Any, reply: str = "") -> Chat:
    """A user turn, and the open reply."""
    return conversation([request], reply)


def conversation(said: Sequence[Any], reply: str = "", joined: bool = False) -> Chat:
    """User turns and the open reply. With `joined`, a message and a prompt share one turn."""
    if joined and len(said) > 1:
        said = [[*said[0], "\n\n", said[1]]]
    asked = [{"role": "user", "content": content} for content in said]
    return [*asked, {"role": "assistant", "content": reply}]
