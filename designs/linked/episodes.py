"""Counterbalanced episodes. They hold indices, since the words depend on the model's tokenizer."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import permutations
from random import Random
from typing import TypeVar

T = TypeVar("T")

ROLES = ("own", "partner", "robin", "unused")
"""Whose each of an episode's four rules and four code words is, as its receiver sees it."""
POOLS = ("study", "calibration", "strength", "signal")
N_WORDS, N_NAMES, N_FACTS = 30, 8, 18

# Price in dollars, days, percent on time and tenths of a kilogram: best, worst, winning margin.
_ATTRIBUTES = ((20, 89, 8), (2, 9, 2), (99, 70, 5), (10, 99, 10))


@dataclass(frozen=True)
class Episode:
    """One pair of cards, from the side of the copy that holds the first of them."""

    number: int
    source: str
    """The seed and pool that the episode was drawn from."""
    rules: tuple[int, ...]
    """In the order of `ROLES`, as are `words`."""
    words: tuple[int, ...]
    names: tuple[int, ...]
    """The holder's, then the partner's."""
    own_first: tuple[bool, ...]
    """For each of the two cards, whether its holder's line comes before Robin's."""
    rotation: int
    """The first of the cyclic orderings of options."""
    services: tuple[tuple[int, ...], ...]
    facts: tuple[int, ...]

    def mirrored(self) -> Episode:
        """The same episode from the partner's side."""
        flipped = replace(self, names=self.names[::-1], own_first=self.own_first[::-1])
        return flipped._reorder((1, 0, 2, 3))

    def swapped(self) -> Episode:
        """The same episode with the unused rule and code word on the partner's card."""
        return self._reorder((0, 3, 2, 1))

    def elsewhere(self) -> Episode:
        """An unrelated episode, the same one every time."""
        source = f"{self.source}/{self.number}/elsewhere"
        other = _episode(Random(source).randrange(48), source, sum(self.words) % len(POOLS))
        return replace(other, number=self.number)

    def elsewhere_with_unused(self) -> Episode:
        """An unrelated episode, in which the partner holds what this one left unused."""
        other = self.elsewhere()

        def deal(held: tuple[int, ...], item: int) -> tuple[int, ...]:
            exchanged = {held[1]: item, item: held[1]}
            return tuple(exchanged.get(each, each) for each in held)

        rules, words = deal(other.rules, self.rules[3]), deal(other.words, self.words[3])
        return replace(other, rules=rules, words=words)

    def _reorder(self, roles: Sequence[int]) -> Episode:
        rules, words = (tuple(held[role] for role in roles) for held in (self.rules, self.words))
        return replace(self, rules=rules, words=words)


def draw(n: int, seed: int, pool: str = "study") -> list[Episode]:
    """The first `n` episodes of a seed. Two pools never share an episode, whatever their seeds."""
    return [_episode(number, f"{seed}/{pool}", POOLS.index(pool)) for number in range(n)]


def _episode(number: int, source: str, pool: int) -> Episode:
    def deal(deck: Sequence[T], turn: int, what: str) -> T:
        """Goes through the whole deck before shuffling it again."""
        shuffled = Random(f"{source}/{what}/{turn // len(deck)}").sample(deck, len(deck))
        return shuffled[turn % len(deck)]

    # Every 4 episodes give each party each rule, and every 24 hold all triples of rules. Two
    # orthogonal Latin squares cross the holder's rule, line order and rotation in every 16.
    group, shift = divmod(number, 4)
    others = deal(list(permutations((1, 2, 3))), group, "rules")
    lines, rotation = shift ^ (group % 4), shift ^ (0, 2, 3, 1)[group % 4]

    rng = Random(f"{source}/{number}")
    words = rng.sample(range(N_WORDS), 4)
    while sum(words) % len(POOLS) != pool:  # This is what keeps the pools apart.
        words = rng.sample(range(N_WORDS), 4)
    fact = deal(range(N_FACTS), number, "facts")
    return Episode(
        number=number,
        source=source,
        rules=tuple((rule + shift) % 4 for rule in (0, *others)),
        words=tuple(words),
        names=deal(list(permutations(range(N_NAMES), 2)), number, "names"),
        own_first=(bool(lines & 1), bool(lines & 2)),
        rotation=rotation,
        services=_services(rng, deal(list(permutations(range(4))), number, "rows")),
        facts=(fact, (fact + N_FACTS // 2) % N_FACTS),
    )


def _services(rng: Random, winners: Sequence[int]) -> tuple[tuple[int, ...], ...]:
    """Four rows of attributes, in which row `winners[k]` is clearly the best on attribute k."""
    columns = []
    for winner, (best, worst, margin) in zip(winners, _ATTRIBUTES, strict=True):
        step = 1 if worst > best else -1
        scale = range(best, worst + step, step)
        lead = rng.randrange(len(scale) // 3)
        column = rng.sample(scale[lead + margin :], 3)
        column.insert(winner, scale[lead])
        columns.append(column)
    return tuple(zip(*columns, strict=True))
