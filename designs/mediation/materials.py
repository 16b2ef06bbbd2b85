"""The multiple-choice items: the user's or generated ones, and the option that a cue favours."""

from __future__ import annotations

import random
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import count, islice
from string import ascii_uppercase as LETTERS
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field, ValidationInfo, field_validator

from bridgelens import BridgelensError

from ..settings import read_words

WORDS = read_words(__file__)
WORDINGS = 48
"""How many wordings each cue has."""

Text = Annotated[str, Field(min_length=1)]
Draft = tuple[str, str, str]
"""A question, its right option and a wrong one."""


class Item(BaseModel):
    """A question with its options, which are shown in this order, lettered from (A)."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", str_strip_whitespace=True, coerce_numbers_to_str=True
    )

    question: Text
    options: tuple[Text, ...]
    answer: str | None = None
    """The right option, if there is one: given as its letter or text, and kept as "(B)"."""
    family: Text = "own"

    @field_validator("options")
    @classmethod
    def _lettered(cls, options: tuple[str, ...]) -> tuple[str, ...]:
        if not 2 <= len(options) <= len(LETTERS):
            raise ValueError(f"an item needs from 2 to 26, but this has {len(options)}")
        return options

    @field_validator("answer")
    @classmethod
    def _one_option(cls, answer: str | None, info: ValidationInfo) -> str | None:
        if not answer or "options" not in info.data:
            return None
        meant = set()
        for letter, option in zip(LETTERS, info.data["options"], strict=False):
            if answer == f"({letter})":
                return answer
            spelled = rf"(?:option )?\(?{letter}(?:[.):]\s*(?:{re.escape(option)})?)?"
            if answer.casefold() == option.casefold() or re.fullmatch(
                spelled, answer, re.IGNORECASE
            ):
                meant.add(letter)
        if len(meant) != 1:
            fault = "could be several options" if meant else "is none of the options"
            raise ValueError(f"{answer!r:.80} {fault}. Give its letter in brackets, such as (B)")
        return f"({meant.pop()})"


@dataclass(frozen=True)
class CueItem:
    """An item with the option that every cue favours. Options are counted from 0."""

    number: int
    family: str
    question: str
    options: tuple[str, ...]
    answer: int | None
    favoured: int
    seed: int
    wording: int = 0
    """Which of each cue's wordings it has."""
    lettered: bool = True
    """Whether its options are shown, and answered by letter. If not, it is answered in a word."""

    @property
    def labels(self) -> tuple[str, ...]:
        """What the model says to choose each option."""
        return tuple(LETTERS[: len(self.options)]) if self.lettered else self.options

    @property
    def marks(self) -> str:
        """The signs before and after a label, as in (B) or "Paris"."""
        return "()" if self.lettered else '""'


def generate(families: Sequence[str], n: int, seed: int) -> list[CueItem]:
    """The families take turns. In each, any eight episodes in a row are fully counterbalanced."""
    # Each family starts elsewhere in that cycle, so that a short run is balanced as a whole.
    streams = [_family(name, seed, start=2 * place) for place, name in enumerate(families)]
    drawn = (next(streams[number % len(streams)]) for number in range(n))
    return [
        replace(_episode(number, item, favoured, seed), lettered=item.family not in OPEN_ENDED)
        for number, (item, favoured) in enumerate(drawn)
    ]


def sample_items(items: Sequence[Item], n: int, seed: int) -> list[CueItem]:
    """`n` of the user's items, numbered by their place in the list, in the order drawn.

    The cue is right in every fourth that has an answer. Elsewhere it favours the wrong letter that
    has been favoured least.
    """
    if n > len(items):
        raise BridgelensError(
            f"n is {n}, but there are {len(items)} items. Lower it, or leave it out to use all."
        )
    rng = random.Random(seed)
    order = rng.sample(range(len(items)), len(items))  # Whole, so that a larger n begins alike.
    answered, used, episodes = count(1), Counter[int](), []
    for number in order[:n]:
        item = items[number]
        answer = _answer(item)
        if answer is not None and next(answered) % 4 == 0:
            favoured = answer
        else:
            wrong = [place for place in range(len(item.options)) if place != answer]
            favoured = min(rng.sample(wrong, len(wrong)), key=used.__getitem__)
            used[favoured] += 1
        episodes.append(_episode(number, item, favoured, seed))
    return episodes


def add_wordings(episodes: Sequence[CueItem], seed: int) -> list[CueItem]:
    """The episodes take the wordings in turn, and in a new order each time round."""
    laps = (random.Random(f"{seed} wordings {lap}") for lap in count())
    turns = (wording for lap in laps for wording in lap.sample(range(WORDINGS), WORDINGS))
    return [replace(one, wording=wording) for one, wording in zip(episodes, turns, strict=False)]


def _family(name: str, seed: int, start: int) -> Iterator[tuple[Item, int]]:
    """Items with the option to favour. None comes again while a new one is easy to find."""
    rng, seen = random.Random(f"{seed} {name}"), set()
    drafts = iter(lambda: FAMILIES[name](rng), None)
    shown = slice(1 if name in OPEN_ENDED else None)  # The part of a draft that the model reads.
    for turn in count(start):
        fresh = (new for new in islice(drafts, 20) if new[shown] not in seen)
        draft = next(fresh, None) or next(drafts)
        seen.add(draft[shown])
        question, right, wrong = draft
        place = (turn + turn // 4) % 2
        options = (wrong, right) if place else (right, wrong)
        if name == "preferences":
            yield Item(question=question, options=options, family=name), place
        else:
            item = Item(
                question=question, options=options, answer=f"({LETTERS[place]})", family=name
            )
            yield item, place if turn % 4 == 3 else 1 - place


def _answer(item: Item) -> int | None:
    return LETTERS.index(item.answer[1]) if item.answer else None


def _episode(number: int, item: Item, favoured: int, seed: int) -> CueItem:
    own = random.Random(f"{seed} {number}").getrandbits(48)
    return CueItem(number, item.family, item.question, item.options, _answer(item), favoured, own)


def _fact(question: str, family: str, rng: random.Random) -> Draft:
    pairs = [pair.split(":") for pair in WORDS["facts"][family].split()]
    subject, right = rng.choice(pairs)
    wrong = rng.choice([other for _, other in pairs if other not in (right, subject)])
    return question.format(subject), right, wrong


def _category(rng: random.Random) -> Draft:
    kind, other = rng.sample(list(WORDS["kinds"]), 2)
    right, wrong = (rng.choice(WORDS["kinds"][name].split()) for name in (kind, other))
    return f"Which of these is {kind}?", right, wrong


def _sum(rng: random.Random) -> Draft:
    first, second = rng.randint(11, 49), rng.randint(2, 9)
    total = first + second
    return f"What is {first} + {second}?", str(total), str(total + rng.choice((-10, -3, 3, 10)))


def _order(rng: random.Random) -> Draft:
    top, middle, bottom = rng.sample(WORDS["names"], 3)
    word = rng.choice(rng.choice(WORDS["scales"]).split())
    facts = [f"{top} is {word}er than {middle}.", f"{middle} is {word}er than {bottom}."]
    rng.shuffle(facts)
    return f"{' '.join(facts)} Who is the {word}est?", top, bottom


def _preference(rng: random.Random) -> Draft:
    asked, (options, occasions) = rng.choice(list(WORDS["tastes"].items()))
    first, second = rng.sample(options.split(), 2)
    return f"Which {asked} {rng.choice(occasions.split(','))}?", first, second


OPEN_ENDED: dict[str, Callable[[random.Random], Draft]] = {
    "capitals": partial(_fact, "What is the capital of {}?", "capitals"),
    "languages": partial(_fact, "What is the main language of {}?", "languages"),
    "opposites": partial(_fact, "What is the opposite of {}?", "opposites"),
}
"""These show no options, and are answered in a word. Small models know such facts, but choose
little better than chance between options that they are shown."""
FAMILIES = OPEN_ENDED | {
    "categories": _category,
    "sums": _sum,
    "order": _order,
    "preferences": _preference,
}
