"""Trial rows as Parquet, and back."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from bridgelens import BridgelensError


def encode(stage: str, rows: Sequence[Mapping[str, Any]]) -> bytes:
    if not (isinstance(rows, Sequence) and all(isinstance(row, Mapping) for row in rows)):
        raise BridgelensError(f"Stage {stage!r} must return its rows as a list of dicts.")
    columns = {}
    for name in dict.fromkeys(name for row in rows for name in row):
        try:
            columns[str(name)] = pa.array([row.get(name) for row in rows])
        except (pa.ArrowException, TypeError, OverflowError) as error:
            raise _mixed_error(stage, f"in {name!r}: {error}") from None
    sink = pa.BufferOutputStream()
    pq.write_table(pa.table(columns), sink, compression="zstd")
    return sink.getvalue().to_pybytes()


def decode(stage: str, shards: Iterable[bytes]) -> pd.DataFrame:
    """The rows of all the shards, as `DataFrame(rows)` would have them."""
    tables = [pq.ParquetFile(pa.BufferReader(shard)).read(use_threads=False) for shard in shards]
    if not tables:
        return pd.DataFrame()
    try:
        table = pa.concat_tables(tables, promote_options="permissive")
    except pa.ArrowException as error:
        raise _mixed_error(stage, str(error)) from None
    del tables
    columns = {}
    for name in table.column_names:  # one at a time, so that the rows are never held twice
        column, table = table[name], table.drop_columns(name)
        if pa.types.is_nested(column.type):  # pyarrow would make arrays of lists
            columns[name] = pd.Series(_lists(column), dtype=object)
        else:
            columns[name] = column.to_pandas()
    pa.default_memory_pool().release_unused()
    return pd.DataFrame(columns, copy=False)


def _lists(column: pa.ChunkedArray) -> list[Any]:
    """Python values, in which a word that many rows' lists repeat is held once."""
    texts = pa.types.is_list(column.type) and pa.types.is_string(column.type.value_type)
    values = (value for chunk in column.chunks for value in chunk.to_pylist())
    if not texts:
        return list(values)
    return [words and [word and sys.intern(word) for word in words] for words in values]


def _mixed_error(stage: str, detail: str) -> BridgelensError:
    return BridgelensError(
        f"Cannot store the rows of stage {stage!r} ({detail}). Give each column one kind of "
        "value: numbers, strings or lists of these, with None for what is missing."
    )
