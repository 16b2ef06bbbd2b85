"""Teams of four with private cards, on which links are trained, and what a member is asked."""

from __future__ import annotations

import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from random import Random
from typing import TypeVar

from ..linked.cards import Chat, turns

WORDS = tomllib.loads(Path(__file__).with_name("words.toml").read_text(encoding="utf-8"))
SIZE = 4
_HELD_OUT = 6  # One in so many of the names, attributes and facts is kept for validation.

Item = TypeVar("Item")


@dataclass(frozen=True)
class Prompt:
    """A question with the opening of its reply. Where one choice is right, that comes first."""

    chat: Chat
    choices: Sequence[str]

    def with_options(self, rng: Random) -> Prompt:
        """The same question, to be answered by the number of an option."""
        shown = rng.sample(self.choices, len(self.choices))
        lines = [f"{number}. {choice.strip()}" for number, choice in enumerate(shown, 1)]
        request = "\n".join([self.chat[0]["content"], *lines, rng.choice(WORDS["by_number"])])
        return Prompt(turns(request), [str(shown.index(choice) + 1) for choice in self.choices])


@dataclass(frozen=True)
class Team:
    """Its members, then an outsider who is on all their cards.

    Attributes:
        names: Theirs.
        held: For each of two attributes, the value of each, then one that nobody has.
        quoted: The attributes whose values stand in quotation marks.
        facts: For each member, a question, the opening of its answer and the values, its own first.
        verb: What joins an attribute to its value.
        seed: Of how its cards are worded.
    """

    names: Sequence[str]
    held: Mapping[str, Sequence[str]]
    quoted: Sequence[str]
    facts: Sequence[tuple[str, str, Sequence[str]]]
    verb: str
    seed: float

    @classmethod
    def draw(cls, rng: Random, held_out: bool) -> Team:
        def some(pool: Sequence[Item], count: int) -> list[Item]:
            kept = [x for n, x in enumerate(pool) if (n % _HELD_OUT == 2) == held_out]
            return rng.sample(kept, count)

        def shuffle(values: str) -> list[str]:
            return rng.sample(values.split(", "), SIZE + 2)

        held = {name: shuffle(values) for name, values in some([*WORDS["attributes"].items()], 2)}
        facts = [(a, b, shuffle(values)) for a, b, values in some(WORDS["facts"], SIZE)]
        quoted = [name for name in held if rng.random() < 0.3]
        names = some(WORDS["names"], SIZE + 1)
        return cls(names, held, quoted, facts, rng.choice(WORDS["verbs"]), rng.random())

    def card(self, member: int) -> Chat:
        """The cards of a team are worded alike, so that an overlay lines them up."""
        style, own = Random(self.seed), Random(f"{self.seed} {member}")
        system, opening, line = (
            style.choice(WORDS[k]) for k in ("systems", "introductions", "lines")
        )
        others = [name for n, name in enumerate(self.names[:SIZE]) if n != member]
        listed = own.choice(others) if style.random() < 0.5 else "{}, {} and {}".format(*others)
        order, outsider = own.sample(range(3), 3), self.names[SIZE]

        def state(holder: int, whose: str, who: str) -> str:
            return " ".join(
                line.format(
                    whose=whose,
                    who=who,
                    verb=self.verb,
                    attribute=name,
                    value=self._value(name, holder),
                )
                for name in self.held
            )

        def body(whose: str, who: str, count: int = 3) -> str:
            _, fact, values = self.facts[member]
            parts = [state(member, whose, who), state(SIZE, f"{outsider}'s", f"{outsider} was")]
            parts.append(f"{fact} {values[0]}.")
            return "\n".join(parts[n] for n in order if n < count)

        introduction = opening.format(name=self.names[member], others=listed)
        note = body("My", "I was", style.choice((3, 3, 3, 1, 0))) or "Understood."
        card = turns(f"{introduction}\n{body('Your', 'You were')}", note)
        return [{"role": "system", "content": system}, *card]

    def about(self, holder: int, which: int, kind: str, rng: Random) -> Prompt:
        """A question on one of a holder's two attributes, of a kind that words.toml lists."""
        forms, is_indirect = WORDS["questions"][kind], kind == "indirect"
        attribute, other = list(self.held)[:: 1 - 2 * which]
        fields = {"attribute": attribute, "verb": self.verb, "name": self.names[holder]}
        request, opening = (
            text.format(**fields, known=self._value(other, holder)) for text in rng.choice(forms)
        )
        values = [self.held[attribute][n] for n in (holder, *{*range(SIZE + 2)} - {holder})]
        follows = is_indirect and rng.random() < 0.6
        choices = [value.split(":")[-follows] for value in values]
        if attribute in self.quoted and not is_indirect:
            return Prompt(turns(request, f'{opening} "'.lstrip()), choices)
        return Prompt(turns(request, opening), [f" {c}" if opening else c for c in choices])

    def values(self, holder: int) -> list[str]:
        return [values[holder].partition(":")[0] for values in self.held.values()]

    def fact(self, member: int) -> Prompt:
        request, opening, values = self.facts[member]
        return Prompt(turns(request, opening), [f" {value}" for value in values])

    def _value(self, attribute: str, holder: int) -> str:
        value = self.held[attribute][holder].partition(":")[0]
        return f'"{value}"' if attribute in self.quoted else value
