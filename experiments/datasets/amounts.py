"""Reading a column of labels as numbers or as dates.

One cell cannot tell whether 1.862 has a decimal point or a thousands mark, or whether 01/02/1900 is
in January. So the whole column is read in each notation, and a notation is used only if it reads
every cell that any other does.
"""

from __future__ import annotations

import math
import re
import unicodedata
from collections.abc import Callable, Iterable
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial

from bridgelens import BridgelensError

_NAMED_MONTHS = ("%d %B %Y", "%d %b %Y", "%B %d %Y", "%b %d %Y")
_CLOCKS = ("", " %H:%M", " %H:%M:%S")
_DOUBTS_PER_TELLING_LABEL = 15


def number(text: str, decimal: str) -> float | None:
    """The value of a number with this decimal mark. Other marks may separate its thousands."""
    text = unicodedata.normalize("NFKC", text).replace("\u2212", "-")
    if negative := re.fullmatch(r"\((.+)\)|(.+)-", text):  # as accounts write it
        text = f"-{negative[1] or negative[2]}"
    marks, point = "[ '’.,]".replace(decimal, ""), re.escape(decimal)
    whole = rf"\d+|[1-9]\d{{0,2}}(?:{marks}\d{{3}})+"
    if not re.fullmatch(rf"[+-]?((?:{whole})({point}\d*)?|{point}\d+)([eE][+-]?\d+)?", text):
        return None
    value = float(re.sub(marks, "", text).replace(",", "."))
    return value if math.isfinite(value) else None


def year(text: str, order: str) -> float | None:
    """A date as a year with a fraction. `order` is that of a numeric date that ends in its year."""
    if not re.search(r"\d{4}", text) or (moment := _moment(text, order)) is None:
        return None
    start = datetime(moment.year, 1, 1)
    days = datetime(moment.year, 12, 31).timetuple().tm_yday
    return moment.year + (moment - start).total_seconds() / (days * 86_400)


def _moment(text: str, order: str) -> datetime | None:
    with suppress(ValueError, OverflowError):
        if re.match(r"\d{4}-\d\d-\d\d", text):
            moment = datetime.fromisoformat(text)
            return moment.astimezone(UTC).replace(tzinfo=None) if moment.tzinfo else moment
    parts = re.sub(r"[-/., ]+", " ", re.sub(r"(?<=\d)(st|nd|rd|th)\b", "", text))
    if re.fullmatch(r"\w+ \w+ \d+( [\d:]+)?", parts):
        for day in (order, "%Y %m %d", *_NAMED_MONTHS):
            with suppress(ValueError):
                return datetime.strptime(parts, day + _CLOCKS[min(parts.count(":"), 2)])
    return None


class Amounts:
    """The labels of a column that are numbers, or that are dates.

    Attributes:
        values: Each such label's value, in the notation that reads the most.
        are_dates: Whether they are dates, whose values are years.
    """

    def __init__(self, labels: Iterable[str], decimal: str | None = None) -> None:
        distinct = list(dict.fromkeys(labels))

        def read(notation: Callable[[str], float | None]) -> dict[str, float]:
            return {text: value for text in distinct if (value := notation(text)) is not None}

        numbers = [read(partial(number, decimal=mark)) for mark in decimal or ".,"]
        readings = numbers
        if 2 * max(map(len, numbers)) < len(distinct):
            dates = [read(partial(year, order=order)) for order in ("%d %m %Y", "%m %d %Y")]
            readings = max(numbers, dates, key=lambda some: max(map(len, some)))
        self.are_dates = readings is not numbers
        self._other, self.values = min(readings, key=len), max(readings[::-1], key=len)

    def require_one_reading(self, where: object) -> None:
        """Refuse a column that two notations read differently, or that mixes the two."""
        values, other = self.values, self._other
        doubts = [label for label in other if other[label] != values.get(label)]
        # A few stray labels must not decide how all the others are read.
        telling = len(values) - len(other) if other.keys() < values.keys() else 0
        if len(doubts) <= _DOUBTS_PER_TELLING_LABEL * telling:
            return
        if self.are_dates:
            raise BridgelensError(
                f"In {where}, the dates do not show whether the day or the month comes first, as "
                f"in {doubts[0]!r}. Write them year first, as in 2024-01-31."
            )
        mark, spare = ("point", ",") if "." in doubts[0] else ("comma", ".")
        raise BridgelensError(
            f"In {where}, the {mark} in the label {doubts[0]!r} could mark decimals or thousands. "
            f'Give --decimal "{".,".replace(spare, "")}" if it marks decimals, or --decimal '
            f'"{spare}" if it marks thousands. If the labels are names, give --task classification.'
        )
