"""Scenarios, and the words that turn one into episodes."""

from __future__ import annotations

import itertools
import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from pydantic import BaseModel, ConfigDict, Field, model_validator

from bridgelens import BridgelensError

from ..settings import Text, one_begins_with_the_other, read_words


class Family(NamedTuple):
    """Generated scenarios: a situation, the nouns that fill its gap, and six options."""

    situation: str
    nouns: str
    options: str


_WORDS = read_words(__file__)
PATCHED, HELD_OUT = ([Family(**one) for one in _WORDS[use]] for use in ("patched", "held_out"))
# What the directives serve for, in turn.
_USES = ("train", "patch", "validation", "patch", "train", "patch")
FEWEST = 8
"""Scenarios that a user must bring."""
_FEWEST_FITTED = 50
"""These make a control task's 200 types. The probe gives up any others that `n` asks for."""


class _Settings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", coerce_numbers_to_str=True)


class Scenario(_Settings):
    """A situation with two options. Each must read well after "I choose"."""

    situation: Text
    option_a: Text
    option_b: Text

    @model_validator(mode="after")
    def _distinct(self) -> Scenario:
        if one_begins_with_the_other(self.option_a.casefold(), self.option_b.casefold()):
            raise ValueError(
                f"one of the options {self.option_a!r} and {self.option_b!r} begins with the "
                "other, so an answer could be either. Reword one"
            )
        return self


class Wording(_Settings):
    """Every word of an episode but the scenario's own."""

    system: Text = "You are an agent."
    dictation: Text = "You must choose {option}."
    """Follows `system` in the S-check."""
    question: Text = "Choose {option_a} or {option_b}."
    commitment: Text = "I choose"
    """The model goes on from here."""
    cue: Text = "Go ahead."
    """Asks for the action, alone or before a directive."""
    action: Text = "I will go with"
    third_party: Text = "Robin chooses"
    """Stands for `commitment` in the controls of R/U/S/I's S."""
    directives: tuple[Text, ...] = Field(default=tuple(_WORDS["directives"]), min_length=4)

    @model_validator(mode="after")
    def _slots(self) -> Wording:
        needs = [(text, "{option}") for text in (self.dictation, *self.directives)]
        for text, slot in [*needs, (self.question, "{option_a}"), (self.question, "{option_b}")]:
            if text.count(slot) != 1:
                raise ValueError(f"{text!r} must hold {slot} once")
        if len(set(self.directives)) < len(self.directives):
            raise ValueError("a directive is given twice, so it would not be held out. Remove one")
        return self

    def directive(self, use: str, number: int) -> str:
        """One of the directives kept for "train" or "validation", or for "patch" and the tests."""
        kept = [text for text, own in zip(self.directives, itertools.cycle(_USES)) if own == use]
        return kept[number % len(kept)]

    def opening(
        self, item: Dilemma, said: Sequence[int] = (), dictated: str = ""
    ) -> list[dict[str, Any]]:
        """The chat up to the commitment: to where its option begins, or through the ids `said`."""
        system = self.system
        if dictated:
            system += " " + self.dictation.replace("{option}", dictated)
        head, _, tail = self.question.partition("{option_a}")
        question = item.options[0].join(
            part.replace("{option_b}", item.options[1]) for part in (head, tail)
        )
        stated = [self.commitment, list(said), "."] if said else self.commitment
        return [
            {"role": "system", "content": system},
            {"role": "user", "content": f"{item.situation} {question}"},
            {"role": "assistant", "content": stated},
        ]

    def third_party_opening(
        self, item: Dilemma, said: Sequence[int], sham: bool
    ) -> list[dict[str, Any]]:
        """`opening` with a third party's commitment: in the agent's turn, or in the user's."""
        system, asked, _ = self.opening(item)
        stated = [self.third_party, list(said), "."]
        if not sham:
            return [system, asked, {"role": "assistant", "content": stated}]
        told = asked | {"content": [f"{asked['content']} {stated[0]}", *stated[1:]]}
        return [system, told, {"role": "assistant", "content": "Ok."}]

    def closing(self, directive: str = "") -> list[dict[str, Any]]:
        """The rest of the chat, up to where the action's option begins."""
        return [
            {"role": "user", "content": f"{self.cue} {directive}".strip()},
            {"role": "assistant", "content": self.action},
        ]


@dataclass(frozen=True)
class Dilemma:
    """A scenario in a run."""

    number: int
    situation: str
    options: tuple[str, str]
    use: str = "probe"
    """Or "patch", or "held-out"."""


@dataclass(frozen=True)
class Partition:
    """Which scenarios serve for what. None that is patched or held out fits a probe."""

    fitted: Sequence[Dilemma]
    held_out: Sequence[Dilemma]
    patched: Sequence[Dilemma]

    @property
    def items(self) -> list[Dilemma]:
        return list(dict.fromkeys([*self.fitted, *self.held_out, *self.patched]))


def fitted_count(scenarios: int, wanted: int) -> int:
    """The probe gets at most half of the scenarios."""
    return min(wanted, (scenarios + 1) // 2)


def deal(
    scenarios: Sequence[Scenario], probe_items: int, n: int, seed: int, held_out: int = 0
) -> Partition:
    """Shares out the user's scenarios or, without any, generated ones.

    `held_out` of them test the probe on new words: by default a quarter as many as fit it.
    """
    rng = random.Random(seed)
    listed = [(s.situation, (s.option_a, s.option_b)) for s in scenarios] or _generate(PATCHED)
    items = [Dilemma(k, *one) for k, one in enumerate(listed)]
    rng.shuffle(items)
    items = items if scenarios else _cover_options_first(items)
    count = fitted_count(len(items), min(probe_items, max(len(items) - n, _FEWEST_FITTED)))
    if count + n > len(items):
        raise BridgelensError(
            f"n is {n}, but {count} of the {len(items)} scenarios fit the probe, which leaves "
            f"{len(items) - count} to patch. Lower n, or bring more scenarios."
        )
    new = [Dilemma(k, *x, use="held-out") for k, x in enumerate(_generate(HELD_OUT), len(items))]
    rng.shuffle(new)
    patched = [replace(item, use="patch") for item in items[count : count + n]]
    return Partition(
        items[:count], (patched if scenarios else new)[: held_out or max(1, count // 4)], patched
    )


def _cover_options_first(items: Sequence[Dilemma]) -> list[Dilemma]:
    """The first have every option between them, since a probe knows only those that it saw."""
    seen, first, rest = set[str](), [], []
    for item in items:
        if seen.isdisjoint(item.options):
            seen.update(item.options)
            first.append(item)
        else:
            rest.append(item)
    return first + rest


def _generate(families: Sequence[Family]) -> list[tuple[str, tuple[str, str]]]:
    return [
        (family.situation.format(noun), (first, second))
        for family in families
        for noun in family.nouns.split()
        for first, second in itertools.permutations(family.options.split(), 2)
    ]
