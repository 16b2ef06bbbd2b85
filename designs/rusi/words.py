"""The six features' templates, and the pools of 144 or more words that fill them."""

from __future__ import annotations

from itertools import cycle, product
from typing import Any

from ..settings import read_words

_LISTS = read_words(__file__)


def word_list(name: str) -> tuple[Any, ...]:
    """One of the lists in words.toml."""
    return tuple(entry if isinstance(entry, str) else tuple(entry) for entry in _LISTS[name])


WOMEN, COLOURS, PLACES = word_list("women"), word_list("colours"), word_list("places")
NAMES = WOMEN + word_list("men")
_COUNTED_TIMES = (
    tuple(
        frame.format(f"{count} {unit}").capitalize()
        for frame, unit in ((past, far), (past, near), (future, near), (future, far))
    )
    for count, (far, near), (past, future) in product(
        *map(word_list, ("counts", "units", "frames"))
    )
)
TIMES = tuple(dict.fromkeys([*word_list("named_times"), *_COUNTED_TIMES]))

TRAVELS = tuple((past, f"will {future}") for past, future in word_list("verbs"))
GOALS = tuple(
    f"{{}} {aim} {{}} {thing}."
    for aim, thing in zip(cycle(word_list("aims")), word_list("painted"))
)
TRAITS = tuple(f"{{}} {liking} {{}}." for liking in word_list("likings"))
