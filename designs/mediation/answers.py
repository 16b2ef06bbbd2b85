"""Whether the numbers in a column of answers are the options' texts, or their places."""

from __future__ import annotations

from string import ascii_uppercase as LETTERS
from typing import Any

from bridgelens import BridgelensError

STATED = {"answer_from_0": 0, "answer_from_1": 1, "answer_as_text": None}
"""Columns whose names say how to read them, with the number of the first option."""
_SLACK = 0.02
"""The share of rows by which a reading may trail the best one, and still be in the running."""


def resolve(items: list[dict[str, Any]], column: str) -> list[str]:
    """Put a letter in place of each answer that is a place. Returns a note if that was inferred.

    The whole column is read one way, since a single row cannot tell "2" from the second option.
    """
    open_ = [i for i in items if isinstance(i.get("answer"), str) and not i.pop("keyed", False)]
    if column in STATED:
        first = STATED[column]
    elif any(_number(item["answer"]) is not None for item in open_):
        first = _inferred(open_, column)
    else:
        return []
    if first is None:
        return []
    for item in open_:
        place = _place(item, first)
        # What is no place must not pass for an option's text.
        unfit = f"{item['answer']}, counted from {first}"
        item["answer"] = unfit if place is None else f"({LETTERS[place]})"
    return [f"the answers were read as places, counted from {first}."] * (column not in STATED)


def _inferred(items: list[dict[str, Any]], column: str) -> int | None:
    places = {first: [_place(item, first) for item in items] for first in (None, 0, 1)}
    misses = {first: found.count(None) for first, found in places.items()}
    bound = min(misses.values()) + _SLACK * len(items)
    best, *rivals = sorted(
        (first for first in places if misses[first] <= bound), key=misses.__getitem__
    )
    if misses[best] == len(items):
        return None
    for rival in rivals:
        for item, one, other in zip(items, places[best], places[rival], strict=True):
            if one != other and _number(item["answer"]) is not None:
                choices = [name for name, first in STATED.items() if first in (best, *rivals)]
                raise BridgelensError(
                    f"the answer {item['answer']!r} to {item['question']!r:.60} could be an index"
                    f"{' or an option' if None in (best, *rivals) else ' from 0 or from 1'}. Say "
                    f"which with {' or '.join(f'--column {name}={column}' for name in choices)} "
                    "(the setting items_columns)."
                )
    return best


def _place(item: dict[str, Any], first: int | None) -> int | None:
    """The option that an answer stands for. As text, one that is no number is `Item`'s to find."""
    number, options = _number(item["answer"]), item["options"][: len(LETTERS)]
    if first is not None:
        return number - first if number is not None and 0 <= number - first < len(options) else None
    if number is None:
        return -1
    return options.index(item["answer"]) if item["answer"] in options else None


def _number(answer: str) -> int | None:
    digits = answer.removesuffix(".0")
    return int(digits) if digits.isdecimal() and len(digits) < 20 else None
