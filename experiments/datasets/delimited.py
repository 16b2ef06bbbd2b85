"""CSV and TSV. The csv module reads them, once their separator and header are known."""

from __future__ import annotations

import csv
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import pandas as pd

from . import headers, sources
from .sources import DataSource

SEPARATORS = "\t,;|"
_QUOTED = r'"[^"]*+(?:""[^"]*+)*+"'


def read(source: DataSource, text: str, wanted: headers.Wanted) -> pd.DataFrame:
    csv.field_size_limit(max(csv.field_size_limit(), sources.MAX_BYTES))
    opening = text.split("\n", headers.SAMPLED_ROWS)[: headers.SAMPLED_ROWS]
    start, separator = _layout(opening, wanted)
    sample = _sample(opening[start:], separator)
    source.require_cells(len(sample[0][1]) * text.count("\n"))
    headless = headers.is_headless(sample, wanted)
    start = 0 if headless else start  # With no header, no row can be told to be a title.
    rows = _read_rows(source, text.split("\n", start)[start], start + 1, separator)
    return headers.to_table(source, rows, wanted, headless=headless)


def _layout(lines: Sequence[str], wanted: headers.Wanted) -> tuple[int, str]:
    """How many lines come before the header, and the separator."""
    named = []
    for separator in SEPARATORS:  # line by line, since a title may leave a quote open
        rows = [(at, _sample([line], separator)[0][1]) for at, line in enumerate(lines)]
        if (start := headers.naming(rows, wanted)) is not None:
            named.append((start, -len(rows[start][1]), separator))
    if named:
        start, _, separator = min(named)
        return start, separator
    guesses = {one: headers.fullest(_sample(lines, one)) for one in ("," + SEPARATORS)}
    separator = max(guesses, key=lambda one: guesses[one][0])
    return guesses[separator][1], separator


def _sample(lines: Sequence[str], separator: str) -> headers.Rows:
    return _parse(lines, separator, 0, skipinitialspace=True)[0]


def _parse(
    lines: Iterable[str], separator: str, first: int, **dialect: Any
) -> tuple[headers.Rows, int | None]:
    """The rows with their lines, counted from `first`, up to any malformed one, and its line."""
    reader = csv.reader((f"{line}\n" for line in lines), delimiter=separator, **dialect)
    rows, line = [], first
    try:
        for cells in reader:
            rows.append((line, tuple(cells)))  # Lists would keep the garbage collector busy.
            line = first + reader.line_num
    except csv.Error:
        return rows, line
    return rows, None


def _read_rows(source: DataSource, body: str, first: int, separator: str) -> headers.Rows:
    """The rows from line `first` on. A quote that is left open must not swallow later ones."""
    rows, fault = _parse(_unpad(body, separator), separator, first, strict=True)
    if separator == "\t" and '"' in body:  # Many programs write TSV with no quoting.
        widths = Counter(line.count("\t") for line in body.split("\n") if line.strip())
        uneven = widths.total() - max(widths.values())
        swallows = not uneven and any("\t" in c and "\n" in c for _, cells in rows for c in cells)
        if swallows or (fault and sources.are_few(uneven, widths.total())):
            return list(enumerate((line.split("\t") for line in body.split("\n")), first))
    if fault:
        raise source.error(fault, 'a quoted cell is malformed. Close it, and write " in it as "".')
    return rows


def _unpad(body: str, separator: str) -> list[str]:
    """The lines without the spaces around a quoted cell, and without one after every separator if
    the header has it too. Other spaces are the cell's own."""
    everywhere = f"{separator} " in body.partition("\n")[0]
    if everywhere or ' "' in body or '" ' in body:
        padding = '(?: *+(?=")' + (f"|(?<=[{separator}]) " if everywhere else "") + ")"
        body = re.sub(rf"(?<![^{separator}\n]){padding}(?:({_QUOTED}) *+)?", r"\1", body)
    return body.split("\n")
