"""The table in an xlsx workbook."""

from __future__ import annotations

import io
import warnings
import zipfile
from typing import Any

import pandas as pd

from bridgelens import BridgelensError

from . import headers
from .cells import as_text
from .sources import DataSource


def read(source: DataSource, data: bytes, wanted: headers.Wanted) -> pd.DataFrame:
    """The first sheet that names the wanted columns, or else the first that holds a table."""
    source.unit = "row"
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            source.require_unpacked(sum(part.file_size for part in archive.infolist()))
        with warnings.catch_warnings(action="ignore"):  # openpyxl's, about styles
            file = pd.ExcelFile(io.BytesIO(data), engine="openpyxl")
            sheets = {sheet.title: _cells(sheet) for sheet in file.book.worksheets}
    except BridgelensError:
        raise
    except Exception as error:  # whatever the zip, XML and workbook readers raise
        raise BridgelensError(
            f"{source} is a damaged workbook, or an archive ({error}). Save it as CSV or xlsx."
        ) from None
    source.require_cells(sum(sheet.size for sheet in sheets.values()))

    ranked = []
    for name, sheet in sheets.items():
        rows = list(enumerate(sheet.head(headers.SAMPLED_ROWS).map(as_text).to_numpy().tolist()))
        start = headers.naming(rows, wanted)
        (agreeing, _), guess = headers.fullest(rows)
        ranked.append((start is None, agreeing < 2, name, guess if start is None else start, rows))
    _, _, name, start, rows = min(ranked, key=lambda sheet: sheet[:2])
    header = rows[start : start + 1]
    alike = [n for _, _, n, at, its in ranked if header and its[at:] and its[at][1] == header[0][1]]
    if alike[1:]:
        raise BridgelensError(
            f"The sheets {alike[0]!r} and {alike[1]!r} of {source} have the same columns, and only "
            "one can be read. Join them, or save the one that you mean as a file of its own."
        )
    if len(sheets) > 1:
        source.notes.append(f"Of the {len(sheets)} sheets of {source.name}, {name!r} was read.")
    headless = headers.is_headless(rows[start:], wanted)
    start = 0 if headless else start
    with file, warnings.catch_warnings(action="ignore"):
        _note_formats(source, file.book[name], start)
    cells = sheets[name].to_numpy().tolist()
    grid = pd.DataFrame([[as_text(cell) for cell in row] for row in cells], dtype=object)
    grid = grid.set_axis(range(1, len(grid) + 1)).iloc[start:]
    return headers.to_table(source, grid, wanted, headless=headless)


def _cells(sheet: Any) -> pd.DataFrame:
    """With errors such as #N/A as empty. The parser of pandas 2.2 takes 1 after TRUE for TRUE."""
    sheet.reset_dimensions()  # Some programs state them wrongly.
    filled = {
        cell.row: {c.column: c.value for c in row if c.value is not None and c.data_type != "e"}
        for row in sheet.rows
        if (cell := next((c for c in row if c.value is not None), None))
    }
    width = max((max(row, default=0) for row in filled.values()), default=0)
    rows = (filled.get(number, {}) for number in range(1, max(filled, default=0) + 1))
    return pd.DataFrame([[row.get(n + 1, "") for n in range(width)] for row in rows], dtype=object)


def _note_formats(source: DataSource, sheet: Any, start: int) -> None:
    """A spreadsheet shows 0.1 as 10%, but stores the two apart."""
    formatted = (
        cell
        for row in sheet.iter_rows(min_row=start + 1)
        for cell in row
        if not isinstance(cell.value, str | bool | None)
        and cell.number_format not in ("General", "@")
    )
    if first := next(formatted, None):
        source.notes.append(
            f"{source.name} shows {1 + sum(1 for _ in formatted)} of its numbers and dates in a "
            f"format that was not read: {first.coordinate} has {first.number_format!r:.40}, and "
            f"was read as {as_text(first.value)!r}. To read what it shows, save the sheet as CSV."
        )
