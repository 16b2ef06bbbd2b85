"""Finding a text that shares most of its words with another, without comparing every pair.

Each text's words are sorted from the rarest to the commonest. Near-copies differ in at most a fifth
of their words, so the first word that they share lies within that fifth, and each further one lies
at most one place later. The texts are therefore kept in a tree, whose branches are the words that
may be shared first, second and so on. A node is split only if it holds many texts, as happens when
they come from one template, so a search compares only a few texts however many there are.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from heapq import heappop, heappush
from itertools import chain

NEAR = 0.8
"""The share of their distinct words that near-copies have in common."""
_LEAF = 32
"""A node of at most this many texts is not split."""
# No exact search is linear on every input. These limits, which count for each word of input, keep
# this one linear on long texts that have no rare words. It tries the likeliest branches first.
_MOST_ENTRIES, _MOST_STEPS = 5, 40

Path = tuple[int, ...]


class OverlapIndex:
    """The words of many texts, each under a number of the caller's choosing."""

    def __init__(self, texts: Mapping[int, Iterable[str]]) -> None:
        distinct = {place: {*words} for place, words in texts.items()}
        counts = Counter(chain.from_iterable(distinct.values()))
        rarest_first = sorted(counts, key=lambda word: (counts[word], word))
        self._ranks = {word: rank for rank, word in enumerate(rarest_first)}
        self._words = {place: self._rank_words(words) for place, words in distinct.items() if words}
        self._bits = {place: _bits(words) for place, words in self._words.items()}
        self._root = sorted(self._words, key=lambda place: (len(self._words[place]), place))
        self._splits: dict[Path, dict[int, list[int]]] = {}
        self._room = _MOST_ENTRIES * counts.total()

    def closest(self, words: Iterable[str]) -> int:
        """The number of the text that shares the most with these words, or -1 if none is near."""
        ranks = self._rank_words({*words})
        own, bits, size, spare = {*ranks}, _bits(ranks), len(ranks), _spare(ranks)
        least = bits.bit_count() - spare
        best, found, steps = NEAR - 1e-9, -1, _MOST_STEPS * size
        nodes: list[tuple[int, Path, list[int]]] = [(0, (), self._root)] if self._root else []
        while nodes and steps > 0:
            skipped, path, places = heappop(nodes)
            if (size - skipped) / max(size, len(self._words[places[0]])) <= best:
                continue
            # A text that shares nothing beyond the path cannot beat the first, the shortest.
            branches = self._split(path, places)
            tried = places[: 1 if branches else steps]
            steps -= len(tried)
            for place in [p for p in tried if (bits & self._bits[p]).bit_count() >= least]:
                theirs = self._words[place]
                if (share := len(own.intersection(theirs)) / max(size, len(theirs))) > best:
                    best, found = share, place
            for at in range(skipped + len(path), min(size, spare + len(path) + 1)):
                if ranks[at] in branches:
                    heappush(nodes, (at - len(path), (*path, ranks[at]), branches[ranks[at]]))
        return found

    def _rank_words(self, words: set[str]) -> tuple[int, ...]:
        return tuple(sorted([self._ranks.get(word, -1) for word in words]))

    def _split(self, path: Path, places: list[int]) -> dict[int, list[int]]:
        """The texts of a node under each word that may be shared next, or none for a leaf."""
        if path not in self._splits and len(places) > _LEAF and self._room > 0:
            branches = self._splits[path] = defaultdict(list)
            for place in places:
                words = self._words[place]
                start = words.index(path[-1]) + 1 if path else 0
                for word in words[start : _spare(words) + len(path) + 1]:
                    branches[word].append(place)
            self._room -= sum(map(len, branches.values()))
        return self._splits.get(path, {})


def _bits(words: tuple[int, ...]) -> int:
    """A bit for each word. Each bit that another text lacks proves that it lacks a word."""
    return sum({1 << word % 509 for word in words})


def _spare(words: tuple[int, ...]) -> int:
    """How many of these words a near-copy may lack."""
    return int(len(words) * (1 - NEAR) + 1e-9)
