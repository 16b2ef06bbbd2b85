"""Finding the header of a sheet or a delimited file, and naming its columns."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from statistics import median_low, mode
from string import ascii_uppercase
from typing import TYPE_CHECKING

from .sources import DataSource, are_few

if TYPE_CHECKING:
    from pandas import DataFrame

MAX_TITLE_ROWS = 50
SAMPLED_ROWS = 200

Rows = Sequence[tuple[int, Sequence[str]]]
"""Rows of text, each with its place in the file."""
Wanted = Sequence[str | tuple[str, ...]]
"""The columns that show where the header is. A tuple has several names, of which any will do."""


def column_name(header: str) -> str:
    """The name that a header stands for: "Gold label " is `gold_label`."""
    return re.sub(r"[\s_-]+", "_", header.strip()).casefold()


def column_names(headers: Sequence[str]) -> list[str]:
    names = [column_name(header) for header in headers]
    for name, count in Counter(names).items():
        if name and count > 1:
            raise ValueError(f"{count} columns are called {name!r}. Rename one.")
    return names


def choices(wanted: Wanted) -> list[list[str]]:
    return [[*map(column_name, [some] if isinstance(some, str) else some)] for some in wanted]


def naming(rows: Rows, wanted: Wanted) -> int | None:
    """The place of the first row that names all the wanted columns, but not just by number."""
    words = [{name for name in some if not name.isdecimal()} for some in choices(wanted)]
    names = [own or {*some} for own, some in zip(words, choices(wanted), strict=True)]
    opening = ((at, {*map(column_name, row)}) for at, row in rows[:MAX_TITLE_ROWS] if any(words))
    return next((at for at, row in opening if all(row & some for some in names)), None)


def fullest(rows: Rows) -> tuple[tuple[int, int], int]:
    """How many rows agree on which width, and the place of the first that is as full as most.

    The first cell does not count, since that of an index has no name.
    """
    counted = [(at, len(row), sum(bool(cell.strip()) for cell in row[1:])) for at, row in rows]
    if not (counted := [row for row in counted if row[2]]):
        return (0, 0), next((at for at, row in rows if "".join(row).strip()), 0)
    agreement = max((n, width) for width, n in Counter(row[1] for row in counted).items())
    usual = median_low(filled for _, _, filled in counted)
    return agreement, next(at for at, _, filled in counted if filled >= usual)


def is_headless(rows: Rows, wanted: Wanted) -> bool:
    """Whether the first of these rows is data, though it stands where the header would."""
    cells = [_strip(row) for _, row in rows if "".join(row).strip()]
    if not cells or naming(rows[:1], wanted) is not None:
        return False
    if not wanted:
        return _ends_in_answers(cells)
    by_number = all(some[0].isdecimal() for some in choices(wanted))
    return by_number and not all(cell.isdecimal() for cell in cells[0] if cell)


def to_table(source: DataSource, rows: Rows, wanted: Wanted, *, headless: bool) -> DataFrame:
    """A table from rows of text that start at its header, or at its first row if it has none."""
    import pandas as pd

    if not (rows := [row for row in rows if "".join(row[1]).strip()]):
        return pd.DataFrame()
    if headless:
        width = mode(len(cells) for _, cells in rows)
        names = [str(number) for number in range(1, width + 1)]
        source.notes.append(
            f"{source.name} was read as having no header, with its columns numbered from 1."
        )
    else:
        names, rows, width = _split_header(source, rows)

    kept, named = {}, len(names)
    for line, cells in rows:
        if len(cells) == width and (width == named or not "".join(cells[named:]).strip()):
            kept[line] = cells[:named]
        else:
            model = "the usual row" if headless else "the header"
            source.leave_out(
                line,
                f"{model} has {width if len(cells) == named else named} columns but this row has "
                f"{len(cells)}. Give it one cell for each, and put quotes around a cell that holds "
                "the separator.",
            )
    table = pd.DataFrame(list(kept.values()), list(kept), names, dtype=object)
    if headless:
        asked = {name for some in choices(wanted) for name in some}
        names = [name for name in names if name in asked or "".join(table[name]).strip()]
    return table[list(filter(None, names))]


def _split_header(source: DataSource, rows: Rows) -> tuple[list[str], Rows, int]:
    """The columns' names up to the last that has one, the other rows, and the width they need."""
    line, header = rows[0]
    try:
        names = column_names(header)
    except ValueError as error:
        raise source.error(line, str(error)) from None
    named = max(place for place, name in enumerate(names, 1) if name)
    # Files that were joined end to end repeat their header.
    words = _strip(header[:named])
    rows = [row for row in rows if words[0] not in row[1][0] or _strip(row[1][:named]) != words]
    # A separator may end every row, or the header alone. In some rows only, it may hide cells that
    # have shifted.
    widths = {len(cells) for _, cells in rows}
    is_even = len(widths) == 1 and min(widths) >= named
    return names[:named], rows, min(widths) if is_even else len(header)


def _strip(cells: Sequence[str]) -> list[str]:
    return [cell.strip() for cell in cells]


def _ends_in_answers(rows: list[list[str]]) -> bool:
    """Whether even the first row is a question, options and the right one's letter, as in MMLU."""
    last = max(place for place, cell in enumerate(rows[0]) if cell)
    letters = set(ascii_uppercase[: max(0, last - 1)])
    lettered = [[*filter(None, row)][-1].upper() in letters for row in rows]
    is_name = re.fullmatch(r"\w*", rows[0][0], re.ASCII)
    return last > 2 and lettered[0] and not is_name and are_few(lettered.count(False), len(rows))
