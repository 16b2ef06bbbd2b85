"""Texts that are copies or near-copies of each other, which a split must not part unseen."""

from __future__ import annotations

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable
from itertools import chain
from typing import Any

import numpy as np
from jaxtyping import Int

from .inputs import as_codes, as_texts

NEAR = 0.8
"""The share of their words that near-copies have in common."""
_MOST_RIVALS = 200
"""How many texts one word may point to, which keeps the search linear."""
_WORD = re.compile(r"[\u2e80-\u9fff]|[^\s\u2e80-\u9fff]+")  # Chinese and Japanese have no spaces


class _Unpunctuated(dict):
    """A table for `str.translate`."""

    def __missing__(self, code: int) -> int:
        kind = unicodedata.category(chr(code))
        return self.setdefault(code, ord(" ") if kind[0] == "P" or kind == "Cf" else code)


_UNPUNCTUATED = _Unpunctuated()


def text_groups(texts: Any) -> Int[np.ndarray, " text"]:
    """A group for each text, shared by those that differ only in case, spacing or punctuation.

    Args:
        texts: A list of strings.
    """
    listed = as_texts(texts)
    keys = {text: "".join(_plain(text).split()) for text in dict.fromkeys(listed)}
    return as_codes([keys[text] for text in listed], "texts", len(listed))


def near_copies(texts: Any, others: Any) -> Int[np.ndarray, " text"]:
    """For each text, the place in `others` of a near-copy of it, or -1.

    Near-copies are of one group in `text_groups`, or have 80% of their distinct words in common.

    Args:
        texts: A list of strings, such as those of the test split.
        others: Another, such as those of the training split.
    """
    texts, others = as_texts(texts), as_texts(others)
    groups = text_groups([*others, *texts]).tolist()
    same = {group: place for place, group in reversed([*enumerate(groups[: len(others)])])}
    words = {place: _words(others[place]) for place in sorted(same.values())}
    counts = Counter(chain.from_iterable(words.values()))

    def rarest(some: frozenset[str]) -> Iterable[str]:
        """Two texts that share enough words must share one of these."""
        ordered = sorted(some, key=lambda word: (counts[word], word))
        return ordered[: int(len(some) * (1 - NEAR) + 1e-9) + 1]

    index = defaultdict(list)
    for place, theirs in words.items():
        for word in rarest(theirs):
            index[word].append(place)

    def nearest(text: str) -> int:
        own = _words(text)
        rivals = sorted({place for word in rarest(own) for place in index[word][:_MOST_RIVALS]})
        shares = {at: len(own & words[at]) / max(len(own), len(words[at])) for at in rivals}
        return max((at for at in rivals if shares[at] >= NEAR), key=shares.__getitem__, default=-1)

    keyed = dict(zip(texts, groups[len(others) :], strict=True))
    found = {text: same[group] if group in same else nearest(text) for text, group in keyed.items()}
    return np.array([found[text] for text in texts])


def _plain(text: str) -> str:
    return unicodedata.normalize("NFKC", text).casefold().translate(_UNPUNCTUATED)


def _words(text: str) -> frozenset[str]:
    return frozenset(_WORD.findall(_plain(text)))
