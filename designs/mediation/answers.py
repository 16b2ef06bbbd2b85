"""Whether the numbers in a column of answers are the options' texts, or their places."""

from __future__ import annotations

import re
from decimal import Decimal
from string import ascii_uppercase as LETTERS
from typing import Any

from bridgelens import BridgelensError

STATED = {"answer_from_0": 0, "answer_from_1": 1, "answer_as_text": None}
"""Columns whose names say how to read them, with the number of the first option."""
_SLACK = 0.02
"""The share of rows by which a reading may trail the best one, and still be in the running."""
_VALUE = re.compile(r"[$€£¥]?\s?(-?\d*\.\d++|-?\d++(?:,\d\d?\b)?+)(?![.,/]\d)")


def resolve(items: list[dict[str, Any]], column: str) -> list[str]:
    """Put a letter in place of each answer that is a place. Returns a note if that was inferred.

    The whole column is read one way, since a single row cannot tell "2" from the second option.
    """
    unresolved = [
        i for i in items if isinstance(i.get("answer"), str) and not i.pop("keyed", False)
    ]
    if column in STATED:
        first = STATED[column]
    elif any(_number(item["answer"]) is not None for item in unresolved):
        first = _infer_base(unresolved, column)
    else:
        first = None
    if first is None:
        return _by_value(unresolved, is_stated=column in STATED)
    for item in unresolved:
        place = _place(item, first)
        # What is no place must not pass for an option's text.
        unfit = f"{item['answer']}, counted from {first}"
        item["answer"] = unfit if place is None else f"({LETTERS[place]})"
    return [] if column in STATED else [f"the answers were read as places, counted from {first}."]


def _by_value(items: list[dict[str, Any]], is_stated: bool) -> list[str]:
    """The answer 4 is the option "4.0", or else "4 km". `Item` finds one that is spelled alike."""
    notes: list[str] = []
    for item in items:
        if item["answer"] not in item["options"] and len(places := _match_value(item)) == 1:
            if not (is_stated or notes or _VALUE.fullmatch(option := item["options"][places[0]])):
                notes.append(f"answers such as {item['answer']} were read as {option!r:.40}.")
            item["answer"] = f"({LETTERS[places[0]]})"
    return notes


def _infer_base(items: list[dict[str, Any]], column: str) -> int | None:
    places = {first: [_place(item, first) for item in items] for first in (None, 0, 1)}
    misses = {first: found.count(None) for first, found in places.items()}
    bound = min(misses.values()) + _SLACK * len(items)
    best, *others = sorted(
        (first for first in places if misses[first] <= bound), key=misses.__getitem__
    )
    if misses[best] == len(items):
        return None
    for runner_up in others:
        for item, one, other in zip(items, places[best], places[runner_up], strict=True):
            if one != other and _number(item["answer"]) is not None:
                choices = [name for name, first in STATED.items() if first in (best, *others)]
                raise BridgelensError(
                    f"the answer {item['answer']!r} to {item['question']!r:.60} could be an index"
                    f"{' or an option' if None in (best, *others) else ' from 0 or from 1'}. Say "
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
    places = [options.index(item["answer"])] if item["answer"] in options else _match_value(item)
    return -1 if places[1:] else next(iter(places), None)


def _match_value(item: dict[str, Any]) -> list[int]:
    """The places of the options that are the answer's number, or else that begin with it."""

    def value(found: re.Match[str] | None) -> Decimal | None:
        return Decimal(found[1].replace(",", ".")) if found else None

    if (number := value(_VALUE.fullmatch(item["answer"]))) is None:
        return []
    options = list(enumerate(item["options"][: len(LETTERS)]))
    whole = [place for place, option in options if value(_VALUE.fullmatch(option)) == number]
    return whole or [place for place, option in options if value(_VALUE.match(option)) == number]


def _number(answer: str) -> int | None:
    digits = re.sub(r"\.0+$", "", answer)
    return int(digits) if digits.isdecimal() and len(digits) < 20 else None
