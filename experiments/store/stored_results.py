"""What a finished run found, and results.json, the file in which its folder keeps that."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from bridgelens.designs import Cell, Report
from bridgelens.tools.identity import plain

from ..utils.files import open_json

RESULTS = "results.json"
FORMAT = 1
_PLAIN_PARTS = ("finding", "measures", "legend", "breaches", "labels", "units", "incomparable")
"""The parts of a `Report` that JSON holds as they are. Its sections are kept in report.html."""


@dataclass(frozen=True)
class Results:
    """Everything that a study's analysis derives from a run's rows. `Run` describes each part."""

    estimates: pd.DataFrame
    report: Report
    labelled: Mapping[str, pd.DataFrame]
    cautions: Sequence[str]
    departures: list[str] | None

    @property
    def verdicts(self) -> pd.Series:
        return verdicts(self.report, self.estimates)


def verdicts(report: Report, estimates: pd.DataFrame) -> pd.Series:
    """Those of a report's matrix, and of the estimates that have any."""
    cells = () if report.matrix is None else report.matrix.stack().items()
    found = {
        f"{row} {str(column).partition(':')[0]}": cell.text
        for (row, column), cell in cells
        if isinstance(cell, Cell) and cell.text
    }
    judged = estimates.reindex(columns=["condition", "measure", "verdict"]).dropna()
    found |= {f"{c}: {m}": verdict for c, m, verdict in judged.to_numpy() if verdict}
    return pd.Series(found, dtype=object, name="verdict")


def results_text(results: Results, rows_hash: str) -> str:
    """The content of results.json. `rows_hash` names the rows that the results come from."""
    report = results.report
    data = {
        "format": FORMAT,
        "rows_hash": rows_hash,
        **{part: plain(getattr(report, part)) for part in _PLAIN_PARTS},
        "verdicts": plain(results.verdicts.to_dict()),  # for other programs that read the file
        "cautions": plain(results.cautions),
        "departures": results.departures,
        "estimates": _table_data(results.estimates),
        "gates": _table_data(report.gates),
        "matrix": None if report.matrix is None else _table_data(report.matrix),
        "tables": {name: _table_data(table) for name, table in report.tables.items()},
        "labelled": {name: _table_data(table) for name, table in results.labelled.items()},
    }
    return json.dumps(data) + "\n"


def read_results(path: Path, rows_hash: str) -> Results | None:
    """The results in a results.json, or None if they come from other rows than these."""
    fix = (
        "Restore it from a copy. If the study's version has not changed, `bridgelens report` can "
        "also write it again from the rows."
    )
    with open_json(path, FORMAT, fix) as data:
        if data["rows_hash"] != rows_hash:
            return None
        report = Report(
            **{part: data[part] for part in _PLAIN_PARTS},
            gates=_table(data["gates"]),
            matrix=data["matrix"] and _table(data["matrix"]),
            tables={name: _table(table) for name, table in data["tables"].items()},
        )
        labelled = {name: _table(table) for name, table in data["labelled"].items()}
        estimates = _table(data["estimates"])
        return Results(estimates, report, labelled, data["cautions"], data["departures"])


def _table_data(table: pd.DataFrame) -> dict[str, Any]:
    """A table as JSON data. Unlike pandas' own writers, this keeps every digit and every dtype."""
    is_numbered = table.index.equals(pd.RangeIndex(len(table))) and not table.index.name
    index = {"names": plain(table.index.names[:]), "values": plain(table.index)}
    columns = [
        {
            "name": plain(name),
            # Other dtypes are left to pandas, since their names differ between its versions.
            "dtype": str(cells.dtype)
            if cells.dtype.kind in "biuf" or cells.dtype == object
            else None,
            "values": [_value_data(value, cells.dtype.kind) for value in cells.tolist()],
        }
        for name, cells in table.items()
    ]
    return {"index": None if is_numbered else index, "columns": columns}


def _value_data(value: Any, kind: str) -> Any:
    if isinstance(value, Cell):
        return {"cell": asdict(value)}
    if pd.api.types.is_scalar(value) and pd.isna(value):
        return None
    return str(value) if kind == "f" and math.isinf(value) else plain(value)


def _table(data: Mapping[str, Any]) -> pd.DataFrame:
    columns = [
        pd.Series(list(map(_value, column["values"])), dtype=column["dtype"])
        for column in data["columns"]
    ]
    table = pd.DataFrame(dict(enumerate(columns)))
    if columns:
        table.columns = _labels([column["name"] for column in data["columns"]])
    if index := data["index"]:
        table.index = _labels(index["values"]).set_names(index["names"])
    return table


def _value(data: Any) -> Any:
    if isinstance(data, dict) and data.keys() == {"cell"}:
        return Cell(**data["cell"])
    return math.nan if data is None else data


def _labels(labels: Sequence[Any]) -> pd.Index:
    return pd.Index([tuple(label) if isinstance(label, list) else label for label in labels])
