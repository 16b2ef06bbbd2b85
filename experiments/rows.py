"""Trial rows as Parquet, and back."""

from __future__ import annotations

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
            raise _mixed(stage, f"in {name!r}: {error}") from None
    sink = pa.BufferOutputStream()
    pq.write_table(pa.table(columns), sink, compression="zstd")
    return sink.getvalue().to_pybytes()


def decode(stage: str, shards: Iterable[bytes]) -> pd.DataFrame:
    """The rows of all the shards, as `DataFrame(rows)` would have them."""
    tables = [pq.ParquetFile(pa.BufferReader(shard)).read() for shard in shards]
    if not tables:
        return pd.DataFrame()
    try:
        table = pa.concat_tables(tables, promote_options="permissive")
    except pa.ArrowException as error:
        raise _mixed(stage, str(error)) from None
    frame = table.to_pandas()
    for field in table.schema:
        if pa.types.is_nested(field.type):  # pyarrow would make arrays of lists
            frame[field.name] = pd.Series(table[field.name].to_pylist(), dtype=object)
    return frame


def _mixed(stage: str, detail: str) -> BridgelensError:
    return BridgelensError(
        f"Cannot store the rows of stage {stage!r} ({detail}). Give each column one kind of "
        "value: numbers, strings or lists of these, with None for what is missing."
    )
