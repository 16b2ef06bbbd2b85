"""Drawing the items, and which option the cue favours in each."""

from __future__ import annotations

import random
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import count, islice

from bridgelens import BridgelensError

from .families import FAMILIES, OPEN_ENDED
from .items import LETTERS, Item
from .wordings import WORDINGS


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
