"""Tables whose cells have types of their own: JSON, Parquet, workbooks, DataFrames and Datasets."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any

import pandas as pd
import pyarrow as pa

from bridgelens import BridgelensError

from . import headers
from .cells import TOO_DEEP, Number, Pairs
from .sources import DataSource

_WRAPPERS = ("examples", "items", "rows", "data", "questions", "scenarios")

# The JSON readers of pandas and pyarrow rewrite numbers, and refuse a whole file for one bad line
# or for a column of mixed types.
_JSON = json.JSONDecoder(
    parse_int=str, parse_float=Number, parse_constant=str, object_pairs_hook=Pairs
)
_ROWS_OPEN = re.compile(rf'(?i)(?:\A|"(?:{"|".join(_WRAPPERS)})"\s*:)\s*\[(?=\s*\{{)')
"""Where an array of rows begins."""
_GAP = re.compile(r"[\s,]*")
_NEXT_RECORD = re.compile(r"\n(?=[^\s}\]])|(?<=\})\n(?=\s*\{)")


def from_json(source: DataSource, text: str) -> pd.DataFrame:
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


def _array(source: DataSource, text: str) -> list[tuple[int, Any]] | None:
    """The rows by number, if the file is one array, which may lie in an object."""
    rows, opening = None, text.lstrip()[:1]
    try:
        if opening == "[" and text.endswith("]"):
            rows = [value for _, value in _values(text.replace("[", " ", 1)[:-1])]
        elif opening == "{" or _ROWS_OPEN.match(text):
            pairs = _JSON.decode(text)
            lists = (v for k, v in pairs if k.casefold() in _WRAPPERS)
            rows = next((v for v in lists if type(v) is list and _opens_with_object(v)), None)
            if rows is not None:
                source.beside = {headers.column_name(k): v for k, v in pairs if v is not rows}
    except (ValueError, RecursionError) as error:
        # A fault in an array spoils all that follows it. One in JSON Lines spoils its own line.
        is_first = isinstance(error, json.JSONDecodeError) and error.msg != "Extra data"
        if opening == "[" or (
            is_first and _ROWS_OPEN.search(text, 0, getattr(error, "pos", 0) + 1)
        ):
            raise source.error(getattr(error, "lineno", 1), _not_json(error)) from None
    if rows is None:
        return None
    source.unit = "row"
    return list(enumerate(rows, 1))


def _opens_with_object(rows: list[Any]) -> bool:
    return not rows or isinstance(rows[0], Pairs)


def _lines(text: str) -> list[tuple[int, Any]]:
    """Each value by the line where it begins, or what is wrong with it."""
    with suppress(ValueError, RecursionError):
        return list(_values(text))
    records: list[tuple[int, Any]] = []
    line = 1
    for piece in _NEXT_RECORD.split(text):
        try:
            records += [(line + at - 1, value) for at, value in _values(piece)]
        except (ValueError, RecursionError) as error:
            records.append((line + getattr(error, "lineno", 1) - 1, ValueError(_not_json(error))))
        line += piece.count("\n") + 1
    return records


def _values(text: str) -> Iterator[tuple[int, Any]]:
    """JSON values one after another, with or without commas, and their lines."""
    line, start, end = 1, 0, 0
    while (gap := _GAP.match(text, end)) and gap.end() < len(text):
        line, start = line + text.count("\n", start, gap.end()), gap.end()
        value, end = _JSON.raw_decode(text, start)
        yield line, value


def _not_json(error: Exception) -> str:
    if not isinstance(error, json.JSONDecodeError):
        return TOO_DEEP
    return f"this is not JSON ({error.msg}, at column {error.colno}). Correct it."


def from_parquet(source: DataSource, data: bytes) -> pd.DataFrame:
    import pyarrow.parquet as pq

    try:
        file = pq.ParquetFile(pa.BufferReader(data))
        about = file.metadata
        source.require_cells(about.num_rows * about.num_columns)
        parts = map(about.row_group, range(about.num_row_groups))
        source.require_unpacked(sum(part.total_byte_size for part in parts))
        return _from_arrow(source, file.read())
    except (pa.ArrowException, OSError, ValueError) as error:
        raise BridgelensError(f"{source} is damaged ({error}). Export it again.") from None


def from_memory(source: DataSource) -> pd.DataFrame:
    data = source.data
    if isinstance(data, Mapping) or not (hasattr(data, "shape") and len(data.shape) == 2):
        raise BridgelensError(
            f"{source.name.capitalize()} is not one whole table. Give a DataFrame or a Dataset, "
            'such as data["train"].'
        )
    source.require_cells(data.shape[0] * data.shape[1])
    if isinstance(data, pd.DataFrame):
        return _to_frame(source, [(str(name), column.tolist()) for name, column in data.items()])
    table = data.with_format("arrow")[:]
    return _from_arrow(source, table.replace_schema_metadata(data.features.arrow_schema.metadata))


def _from_arrow(source: DataSource, table: pa.Table) -> pd.DataFrame:
    """`datasets` stores a class as a number, and the classes' names beside the table."""
    features = {}
    with suppress(LookupError, TypeError, ValueError):
        features = dict(json.loads(table.schema.metadata[b"huggingface"])["info"]["features"])
    columns = zip(table.column_names, table.columns, strict=True)
    return _to_frame(
        source,
        [
            (name, _name_labels(column.to_pylist(), {"feature": features.get(name)}))
            for name, column in columns
            if not name.startswith("__index_level_")
        ],
    )


def _name_labels(value: Any, feature: Any) -> Any:
    if not isinstance(feature, dict):
        return value
    if isinstance(value, list):
        return [_name_labels(part, feature.get("feature")) for part in value]
    if isinstance(value, int) and isinstance(names := feature.get("names"), list):
        return names[value] if 0 <= value < len(names) else None
    return value


def _to_frame(source: DataSource, columns: Sequence[tuple[str, list[Any]]]) -> pd.DataFrame:
    source.unit = "row"
    try:
        names = headers.column_names([name for name, _ in columns])
    except ValueError as error:
        raise BridgelensError(f"In {source}, {error}") from None
    cells = {n: pd.Series(c, dtype=object) for n, (_, c) in zip(names, columns, strict=True) if n}
    table = pd.DataFrame(cells)
    return table.set_axis(range(1, len(table) + 1))
