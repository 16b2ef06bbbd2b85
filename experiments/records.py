"""Tables whose cells have types of their own: JSON, Parquet, workbooks, DataFrames and Datasets."""

from __future__ import annotations

import io
import json
import re
import warnings
import zipfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any

import pandas as pd
import pyarrow as pa

from bridgelens import BridgelensError

from . import headers, sources
from .cells import TOO_DEEP, Pairs, as_text
from .sources import Source

_WRAPPERS = ("examples", "items", "rows", "data", "questions", "scenarios")
_MOST_INFLATED = 10
"""How many times the limit on a file a compressed one may hold."""

# The JSON readers of pandas and pyarrow rewrite numbers, and refuse a whole file for one bad line
# or for a column of mixed types.
_JSON = json.JSONDecoder(
    parse_int=str, parse_float=str, parse_constant=str, object_pairs_hook=Pairs
)
_GAP = re.compile(r"[\s,]*")
_NEXT_RECORD = re.compile(r"\n(?=[^\s}\]])|(?<=\})\n(?=\s*\{)")


def from_json(source: Source, text: str) -> pd.DataFrame:
    records = _array(source, text.rstrip())
    if records is None:
        records = _lines(text)
    if len(dict(records)) < len(records):  # several on a line
        source.unit, records = "row", list(enumerate((record for _, record in records), 1))
    rows, names = {}, lru_cache(headers.column_names)
    for line, record in records:
        try:
            if not isinstance(record, Pairs):
                wrong = ValueError('a row must be an object, like {"text": "..."}.')
                raise record if isinstance(record, ValueError) else wrong
            keys, values = zip(*record, strict=True) if record else ((), ())
            rows[line] = dict(zip(names(keys), values, strict=True))
        except ValueError as error:
            source.leave_out(line, str(error))
    found = dict.fromkeys(name for row in rows.values() for name in row)
    source.require_cells(len(rows) * len(found))
    columns = {name: [row.get(name) for row in rows.values()] for name in found}
    return pd.DataFrame(columns, index=list(rows), dtype=object)


def _array(source: Source, text: str) -> list[tuple[int, Any]] | None:
    """The rows by number, if the file is one array, which may lie in an object."""
    rows = None
    if text.lstrip().startswith("[") and text.endswith("]"):
        try:
            rows = _values(text.replace("[", " ", 1)[:-1])
        except (ValueError, RecursionError) as error:
            raise source.error(getattr(error, "lineno", 1), _not_json(error)) from None
    elif text.lstrip().startswith("{"):
        with suppress(ValueError, RecursionError):  # JSON Lines, or a fault that they will name
            lists = (v for k, v in _JSON.decode(text) if k.casefold() in _WRAPPERS)
            rows = next((v for v in lists if type(v) is list and _opens_with_object(v)), None)
    if rows is None:
        return None
    source.unit = "row"
    return list(enumerate(rows, 1))


def _opens_with_object(values: list[Any]) -> bool:
    return not values or isinstance(values[0], Pairs)


def _lines(text: str) -> list[tuple[int, Any]]:
    """Each value by the line where it begins, or what is wrong with it."""
    records, line = [], 1
    for piece in _NEXT_RECORD.split(text):
        begins = line + piece.count("\n", 0, len(piece) - len(piece.lstrip()))
        try:
            records += [(begins, value) for value in _values(piece)]
        except (ValueError, RecursionError) as error:
            records.append((line + getattr(error, "lineno", 1) - 1, ValueError(_not_json(error))))
        line += piece.count("\n") + 1
    return records


def _values(text: str) -> list[Any]:
    """JSON values one after another, with or without commas."""
    values, end = [], 0
    while (gap := _GAP.match(text, end)) and gap.end() < len(text):
        value, end = _JSON.raw_decode(text, gap.end())
        values.append(value)
    return values


def _not_json(error: Exception) -> str:
    if not isinstance(error, json.JSONDecodeError):
        return TOO_DEEP
    return f"this is not JSON ({error.msg}, at column {error.colno}). Correct it."


def from_parquet(source: Source, data: bytes) -> pd.DataFrame:
    import pyarrow.parquet as pq

    try:
        file = pq.ParquetFile(pa.BufferReader(data))
        about = file.metadata
        source.require_cells(about.num_rows * about.num_columns)
        parts = map(about.row_group, range(about.num_row_groups))
        _require_size(source, sum(part.total_byte_size for part in parts))
        return _from_arrow(source, file.read())
    except (pa.ArrowException, OSError, ValueError) as error:
        raise BridgelensError(f"{source} is damaged ({error}). Export it again.") from None


def from_memory(source: Source) -> pd.DataFrame:
    data = source.data
    if isinstance(data, Mapping) or not (hasattr(data, "shape") and len(data.shape) == 2):
        raise BridgelensError(
            f"{source.name.capitalize()} is not one whole table. Give a DataFrame or a Dataset, "
            'such as data["train"].'
        )
    source.require_cells(data.shape[0] * data.shape[1])
    if isinstance(data, pd.DataFrame):
        return _framed(source, [(str(name), column.tolist()) for name, column in data.items()])
    table = data.with_format("arrow")[:]
    return _from_arrow(source, table.replace_schema_metadata(data.features.arrow_schema.metadata))


def _from_arrow(source: Source, table: pa.Table) -> pd.DataFrame:
    """`datasets` stores a class as a number, and the classes' names beside the table."""
    features = {}
    with suppress(LookupError, TypeError, ValueError):
        features = dict(json.loads(table.schema.metadata[b"huggingface"])["info"]["features"])
    columns = zip(table.column_names, table.columns, strict=True)
    return _framed(
        source,
        [
            (name, _named(column.to_pylist(), {"feature": features.get(name)}))
            for name, column in columns
            if not name.startswith("__index_level_")
        ],
    )


def _named(value: Any, feature: Any) -> Any:
    if not isinstance(feature, dict):
        return value
    if isinstance(value, list):
        return [_named(part, feature.get("feature")) for part in value]
    if isinstance(value, int) and isinstance(names := feature.get("names"), list):
        return names[value] if 0 <= value < len(names) else None
    return value


def _framed(source: Source, columns: Sequence[tuple[str, list[Any]]]) -> pd.DataFrame:
    source.unit = "row"
    try:
        names = headers.column_names([name for name, _ in columns])
    except ValueError as error:
        raise BridgelensError(f"In {source}, {error}") from None
    cells = {n: pd.Series(c, dtype=object) for n, (_, c) in zip(names, columns, strict=True) if n}
    table = pd.DataFrame(cells)
    return table.set_axis(range(1, len(table) + 1))


def from_workbook(source: Source, data: bytes, wanted: Sequence[str]) -> pd.DataFrame:
    """The first sheet that names the wanted columns, or else the first that holds a table."""
    source.unit = "row"
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            _require_size(source, sum(part.file_size for part in archive.infolist()))
        with warnings.catch_warnings(action="ignore"):  # openpyxl's, about styles
            options = {"header": None, "dtype": object, "na_filter": False, "engine": "openpyxl"}
            sheets = pd.read_excel(io.BytesIO(data), sheet_name=None, **options)
    except BridgelensError:
        raise
    except Exception as error:  # whatever the zip, XML and workbook readers raise
        raise BridgelensError(
            f"{source} is a damaged workbook, or an archive ({error}). Save it as CSV or xlsx."
        ) from None
    source.require_cells(sum(sheet.size for sheet in sheets.values()))

    ranked = []
    for name, sheet in sheets.items():
        opening = sheet.head(headers.SAMPLED_ROWS).map(as_text).to_numpy().tolist()
        start = headers.naming(rows := list(enumerate(opening)), wanted)
        (agreeing, _), guess = headers.fullest(rows)
        ranked.append((start is None, agreeing < 2, name, guess if start is None else start))
    _, _, name, start = min(ranked, key=lambda sheet: sheet[:2])
    if len(sheets) > 1:
        source.notes.append(f"Of the {len(sheets)} sheets of {source.name}, {name!r} was read.")
    grid = sheets[name].map(as_text).astype(object)
    return headers.headed(source, grid.set_axis(range(1, len(grid) + 1)).iloc[start:], wanted)


def _require_size(source: Source, size: int) -> None:
    if size > (limit := _MOST_INFLATED * sources.MAX_BYTES):
        raise BridgelensError(f"{source} unpacks to over {limit >> 20} MB. Use a sample.")
