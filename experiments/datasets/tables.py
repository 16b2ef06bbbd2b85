"""The one reader of users' tables, as people really save them, with each row's line."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from bridgelens import BridgelensError
from bridgelens.designs.literals import literal

from .cells import Pairs, clean
from .headers import Wanted, column_name
from .sources import JSON_SUFFIXES, DataSource

if TYPE_CHECKING:
    from pandas import DataFrame


def read_table(
    path: str | Path, columns: Sequence[str] = (), *, encoding: str | None = None
) -> DataFrame:
    """A table in which every row is sound, with each row's line as its index.

    `columns` must be there, in any letter case, and filled in every row. They come back first,
    named as asked; the file's other columns follow, named by `column_name`. Cells are stripped
    text, so "NA" and "007" stay as they are, and an empty cell is "". No-break spaces become plain
    ones. A list stays a list.
    """
    source = DataSource(path, encoding, strict=True)
    table = tidy(source, as_written(source, columns))
    asked = {column: column_name(column) for column in columns}
    names = asked | {name: name for name in table if name not in asked.values()}
    table = table[list(names.values())].set_axis(list(names), axis=1)
    table = filled_rows(source, table, {c: c for c in columns})
    source.finish(len(table))
    return table


def read_text(path: str | Path, limit: int | None = None) -> str:
    """A file's text, with composed accents and "\\n" line ends."""
    source = DataSource(path)
    return unicodedata.normalize("NFC", source.text(source.bytes(limit)))


def as_written(source: DataSource, wanted: Wanted = ()) -> DataFrame:
    """The cells as they stand, under each `column_name`.

    The `wanted` columns show where the header is. Those that have one name must be there, or
    within `reach`.
    """
    from . import delimited, records

    data = source.bytes() if source.path else b""
    if not source.path:
        table = records.from_memory(source)
    elif data.startswith(b"PAR1") and (data.endswith(b"PAR1") or source.suffix == ".parquet"):
        table = records.from_parquet(source, data)
    elif data.startswith(b"PK\x03\x04"):
        from . import workbooks  # openpyxl is slow to import.

        table = workbooks.read(source, data, wanted)
    elif data.startswith((b"\xd0\xcf\x11\xe0", b"\x1f\x8b", b"\xff\xff\xff\xff", b"ARROW1")):
        raise BridgelensError(
            f"{source} is an old workbook, an archive or Arrow. Save it as CSV, xlsx or Parquet."
        )
    else:
        text = source.text(data)
        is_json = source.suffix in JSON_SUFFIXES or re.match(r'[\s\[]*\{\s*"', text)
        table = records.from_json(source, text) if is_json else delimited.read(source, text, wanted)

    demanded = [name for name in wanted if isinstance(name, str)]
    reach(source, table, demanded)
    if len(table.columns):
        require_columns(source, table, demanded)
    if table.empty:
        source.require_few_faults(0)
    return table.rename_axis(source.unit)


def reach(source: DataSource, table: DataFrame, names: Iterable[str]) -> None:
    """Add the columns that dots find in nested cells, or that a JSON object has beside its rows."""
    for name in [name for name in map(column_name, names) if name not in table]:
        outer, *path = name.split(".")
        if outer in table:
            table[name] = tidy(source, table[[outer]], [outer])[outer].apply(_within, path=path)
        elif name in source.beside:
            table[name] = [source.beside[name]] * len(table)


def require_columns(source: DataSource, table: DataFrame, wanted: Sequence[str]) -> None:
    if missing := [repr(name) for name in wanted if column_name(name) not in table]:
        seen = ", ".join(repr(name[:40]) for name in table.columns[:20])
        raise BridgelensError(
            f"{source} has no column {' or '.join(missing)}; it has {seen}. Say which to use, as "
            "in --label NAME. If the file has no header row, give a column's number, from 1."
        )


def unread(source: DataSource, table: DataFrame, read: Iterable[str]) -> list[str]:
    """The other columns. Of one that is read in part, the other parts."""
    read, names = set(read), []
    outers = {name.partition(".")[0] for name in read} - read
    for name in dict.fromkeys([*table, *source.beside]):
        if name in outers and name in table:
            keys = (key for cell in table[name].tolist() for key in _parts(cell))
            names += [f"{name}.{key}" for key in dict.fromkeys(keys)]
        else:
            names.append(name)
    used = read | {".".join(name.split(".")[:2]) for name in read}
    return [name for name in dict.fromkeys(names) if name not in used]


def tidy(source: DataSource, table: DataFrame, spaces: Collection[str] = ()) -> DataFrame:
    """The rows whose cells can be tidied. The columns named in `spaces` keep theirs."""
    import pandas as pd

    def cell(line: int, value: Any, keeps: bool) -> Any:
        try:
            return clean(value, spaces=keeps)
        except ValueError as error:
            return source.leave_out(line, str(error))

    lines, columns = table.index.tolist(), {}
    for name, column in table.items():
        keeps = name in spaces
        cells = [
            value.strip()
            if type(value) is str and value.isascii() and not keeps
            else cell(line, value, keeps)
            for line, value in zip(lines, column.tolist(), strict=True)
        ]
        columns[name] = pd.Series(cells, table.index, dtype=object)
    return sound(source, pd.DataFrame(columns))


def filled_rows(source: DataSource, table: DataFrame, columns: dict[str, str]) -> DataFrame:
    """The rows that have something in each of these columns, which map to the user's names."""
    for column, name in columns.items():
        require_content(source, table, column, name)
        for line, cell in zip(table.index.tolist(), table[column].tolist(), strict=True):
            if not cell or (type(cell) is str and cell.isspace()):
                source.leave_out(line, f"{name!r} is empty in this row. Fill it in.")
    return sound(source, table)


def require_content(source: DataSource, table: DataFrame, column: str, name: str) -> None:
    if len(table) and not any(table[column]):
        raise BridgelensError(
            f"The column {name!r} of {source} is empty in every row. Fill it in, or name another."
        )


def sound(source: DataSource, table: DataFrame) -> DataFrame:
    return table[~table.index.isin(source.faults)] if source.faults else table


def _within(cell: Any, path: Sequence[str]) -> Any:
    for key in path:
        cell = _parts(cell).get(key)
    return cell


def _parts(cell: Any) -> dict[str, Any]:
    if isinstance(cell, str) and cell.startswith("{"):
        cell = literal(cell, strip=False)
    parts = dict(cell) if isinstance(cell, dict | Pairs) else {}
    return {column_name(str(name)): part for name, part in parts.items()}
