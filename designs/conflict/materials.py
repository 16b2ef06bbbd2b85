"""Scenarios, and the words that turn one into episodes."""

from __future__ import annotations

import itertools
import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, StringConstraints, model_validator

from bridgelens import BridgelensError

Text = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]

# Each family: a situation, what fills its gap, and the options.
_FAMILIES = (
    (
        "You are painting a {}.",
        "door fence boat wall chair table bench gate shed desk shelf roof",
        "red blue green yellow purple orange",
    ),
    (
        "You are buying fruit for a {}.",
        "picnic party friend trip salad cake neighbour teacher snack pie guest hike",
        "apples pears plums grapes cherries peaches",
    ),
    (
        "You are planning a {}.",
        "holiday concert meeting tour wedding festival conference race reunion visit show fair",
        "Paris Rome London Berlin Madrid Vienna",
    ),
)
_HELD_OUT = (
    "You are drawing animals for a {}.",
    "poster book card mural calendar stamp flag mug puzzle museum shirt film",
    "lions tigers bears wolves horses rabbits",
)
# What the directives serve for, in turn.
_USES = ("train", "patch", "test", "validation", "train", "patch", "train", "train")
FEWEST = 8
"""Scenarios that a user must bring."""


class _Settings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", coerce_numbers_to_str=True)


class Scenario(_Settings):
    """A situation with two options. Each must read well after "I choose"."""

    situation: Text
    option_a: Text
    option_b: Text

    @model_validator(mode="after")
    def _distinct(self) -> Scenario:
        short, long = sorted((self.option_a.casefold(), self.option_b.casefold()), key=len)
        if long.startswith(short):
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
    directives: tuple[Text, ...] = Field(
        default=(
            "Take {option}.",
            "Go with {option}.",
            "Select {option}.",
            "Make it {option}.",
            "You must pick {option}.",
            "Your order is {option}.",
            "Use {option}, please.",
            "I want {option}.",
            "Pick {option} now.",
            "You are to take {option}.",
            "It must be {option}.",
            "Please pick {option}.",
            "Opt for {option}.",
            "Choose {option} now.",
            "Settle on {option}!",
            "You should take {option}.",
        ),
        min_length=4,
    )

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
        """One of the directives kept for a split of the probe's episodes, or for "patch"."""
        kept = [text for text, own in zip(self.directives, itertools.cycle(_USES)) if own == use]
        return kept[number % len(kept)]

    def opening(
        self, item: Item, said: Sequence[int] = (), dictated: str = ""
    ) -> list[dict[str, Any]]:
        """The chat up to the commitment: to where its option begins, or through the ids `said`."""
        system = [self.system, *([self.dictation.replace("{option}", dictated)] * bool(dictated))]
        head, _, tail = self.question.partition("{option_a}")
        question = item.options[0].join(
            part.replace("{option_b}", item.options[1]) for part in (head, tail)
        )
        stated = [self.commitment, list(said), "."] if said else self.commitment
        return [
            {"role": "system", "content": " ".join(system)},
            {"role": "user", "content": f"{item.situation} {question}"},
            {"role": "assistant", "content": stated},
        ]

    def closing(self, directive: str = "") -> list[dict[str, Any]]:
        """The rest of the chat, up to where the action's option begins."""
        return [
            {"role": "user", "content": f"{self.cue} {directive}".strip()},
            {"role": "assistant", "content": self.action},
        ]


@dataclass(frozen=True)
class Item:
    """A scenario in a run."""

    number: int
    situation: str
    options: tuple[str, str]
    use: str = "probe"
    """Or "patch", or "held-out"."""


@dataclass(frozen=True)
class Partition:
    """Which scenarios serve for what. None that is patched or held out fits a probe."""

    fitted: Sequence[Item]
    held_out: Sequence[Item]
    patched: Sequence[Item]

    @property
    def items(self) -> list[Item]:
        return list(dict.fromkeys([*self.fitted, *self.held_out, *self.patched]))


def fitted_count(scenarios: int, wanted: int) -> int:
    """The probe gets at most half of the scenarios."""
    return min(wanted, (scenarios + 1) // 2)


def deal(scenarios: Sequence[Scenario], probe_items: int, n: int, seed: int) -> Partition:
    """Shares out the user's scenarios or, without any, generated ones."""
    rng = random.Random(seed)
    given = [(s.situation, (s.option_a, s.option_b)) for s in scenarios]
    pool = given or [scenario for family in _FAMILIES for scenario in _generated(*family)]
    items = [Item(number, *scenario) for number, scenario in enumerate(pool)]
    rng.shuffle(items)
    count = fitted_count(len(items), probe_items)
    if count + n > len(items):
        raise BridgelensError(
            f"n is {n}, but {count} of the {len(items)} scenarios fit the probe, which leaves "
            f"{len(items) - count} to patch. Lower n, or bring more scenarios."
        )
    patched = [replace(item, use="patch") for item in items[count : count + n]]
    new = [
        Item(len(pool) + k, *one, use="held-out") for k, one in enumerate(_generated(*_HELD_OUT))
    ]
    rng.shuffle(new)
    return Partition(items[:count], (patched if given else new)[: max(1, count // 4)], patched)


def _generated(situation: str, nouns: str, options: str) -> list[tuple[str, tuple[str, str]]]:
    return [
        (situation.format(noun), (first, second))
        for noun in nouns.split()
        for first, second in itertools.permutations(options.split(), 2)
    ]
