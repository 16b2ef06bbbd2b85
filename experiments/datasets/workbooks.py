"""The table in an xlsx workbook."""

from __future__ import annotations

import io
import warnings
import zipfile
from collections.abc import Iterable
from typing import Any

import openpyxl
import pandas as pd

from bridgelens import BridgelensError

from . import headers
from .cells import as_text
from .sources import DataSource


def read(source: DataSource, data: bytes, wanted: headers.Wanted) -> pd.DataFrame:
    """The first sheet that names the wanted columns, or else the first that holds a table."""
    source.unit = "row"
    try:
        with zipfile.ZipFile(file := io.BytesIO(data)) as archive:
            source.require_unpacked(sum(part.file_size for part in archive.infolist()))
        with warnings.catch_warnings(action="ignore"):  # openpyxl's, about styles
            book = openpyxl.load_workbook(file, read_only=True, data_only=True, keep_links=False)
            sheets = {sheet.title: _filled_cells(sheet) for sheet in book.worksheets}
    except BridgelensError:
        raise
    except Exception as error:  # whatever the zip, XML and workbook readers raise
        raise BridgelensError(
            f"{source} is a damaged workbook, or an archive ({error}). Save it as CSV or xlsx."
        ) from None

    found = []
    for name, cells in sheets.items():
        rows = _as_rows(source, cells)
        named = headers.naming(rows, wanted)
        (agreeing, _), guess = headers.fullest(rows[: headers.SAMPLED_ROWS])
        found.append((named is None, agreeing < 2, name, rows, named or guess))
    _, _, name, rows, start = min(found, key=lambda sheet: sheet[:2])
    alike = [n for _, _, n, its, at in found if rows and dict(its).get(at) == dict(rows)[start]]
    if alike[1:]:
        raise BridgelensError(
            f"The sheets {alike[0]!r} and {alike[1]!r} of {source} have the same columns, and only "
            "one can be read. Join them, or save the one that you mean as a file of its own."
        )
    if len(sheets) > 1:
        source.notes.append(f"Of the {len(sheets)} sheets of {source.name}, {name!r} was read.")
    below = [row for row in rows if row[0] >= start]
    headless = headers.is_headless(below[: headers.SAMPLED_ROWS], wanted)
    _note_formats(source, (cell for cell in sheets[name] if headless or cell.row >= start))
    return headers.to_table(source, rows if headless else below, wanted, headless=headless)


def _filled_cells(sheet: Any) -> list[Any]:
    """Errors such as #N/A count as empty. The parser of pandas 2.2 takes 1 after TRUE for TRUE."""
    sheet.reset_dimensions()  # Some programs state them wrongly.
    return [c for row in sheet.rows for c in row if c.value is not None and c.data_type != "e"]


def _as_rows(source: DataSource, cells: list[Any]) -> headers.Rows:
    numbers, width = {cell.row for cell in cells}, max((cell.column for cell in cells), default=0)
    source.require_cells(len(numbers) * width)
    rows = {number: [""] * width for number in sorted(numbers)}
    for cell in cells:
        rows[cell.row][cell.column - 1] = as_text(cell.value)
    return list(rows.items())


def _note_formats(source: DataSource, cells: Iterable[Any]) -> None:
    """A spreadsheet shows 0.1 as 10%, but stores the two apart."""
    formatted = (
        cell
        for cell in cells
        if not isinstance(cell.value, str | bool) and cell.number_format not in ("General", "@")
    )
    if first := next(formatted, None):
        source.notes.append(
            f"{source.name} shows {1 + sum(1 for _ in formatted)} of its numbers and dates in a "
            f"format that was not read: {first.coordinate} has {first.number_format!r:.40}, and "
            f"was read as {as_text(first.value)!r}. To read what it shows, save the sheet as CSV."
        )
