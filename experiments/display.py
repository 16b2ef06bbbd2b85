"""Tables and sentences as a reader sees them, the same on a page and in a terminal."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd

if TYPE_CHECKING:
    from .results import Run


class Cell(NamedTuple):
    text: str
    detail: str = ""
    """Smaller words under the text, such as an interval."""
    tone: str = ""
    """`good`, `bad` or nothing."""


@dataclass(frozen=True)
class Grid:
    header: Sequence[str]
    rows: Sequence[Sequence[Cell]]
    numeric: Sequence[bool]


def text(value: Any) -> str:
    """A cell's words. Three decimals keep a rate of 0.997 from passing for 1."""
    if pd.api.types.is_scalar(value) and pd.isna(value):
        return ""
    if isinstance(value, bool | np.bool_):
        return "yes" if value else "no"
    if isinstance(value, Real) and not isinstance(value, Integral):
        number = float(value) + 0.0  # which turns -0.0 into 0.0
        if 0 < abs(number) < 0.0005:
            return f"{number:.1e}"
        return f"{number:.{3 if abs(number) < 10 else 2}f}"
    return ", ".join(map(text, value)) if isinstance(value, list | tuple) else str(value)


def grid(table: pd.DataFrame) -> Grid:
    """Any table. Its index is shown unless it only counts rows."""
    if any(table.index.names) or table.index.dtype.kind not in "iu":
        names = [name or " " * (i + 1) for i, name in enumerate(table.index.names)]
        table = table.rename_axis(names).reset_index(allow_duplicates=True)
    rows = [[_cell(value) for value in row] for row in table.itertuples(index=False, name=None)]
    header = [" ".join(map(str, c)) if isinstance(c, tuple) else str(c) for c in table.columns]
    return Grid(header, rows, [dtype.kind in "iuf" for dtype in table.dtypes])


def crossed(estimates: pd.DataFrame, across: str, order: Sequence[str]) -> Grid:
    """Estimates with their intervals: conditions down, and across the values that `order` names."""
    shown = estimates[estimates[across].isin(order)]
    if shown.duplicated(["condition", across]).any():  # only further columns tell these rows apart
        return grid(shown.reset_index(drop=True))
    columns = [name for name in dict.fromkeys(order) if (shown[across] == name).any()]
    rows = []
    for condition, group in shown.groupby("condition", sort=False, dropna=False):
        cells = {row[across]: _estimate(row) for row in group.to_dict("records")}
        rows.append([_cell(condition), *(cells.get(name, Cell("")) for name in columns)])
    return Grid(["condition", *columns], rows, [False] + [True] * len(columns))


def measures(run: Run) -> list[str]:
    return list(run.report.measures or run.estimates["measure"].unique())


def summary(run: Run) -> Grid:
    return crossed(run.estimates, "measure", measures(run))


def tests(run: Run) -> Grid:
    """The estimates to which the study gave a `verdict`, such as its contrasts."""
    columns = ["condition", "measure", "estimate", "low", "high", "note", "verdict", "paper"]
    judged = run.estimates.reindex(columns=columns).to_dict("records")
    rows = [
        [
            Cell(row["condition"], row["measure"]),
            _estimate(row),
            _cell(row["paper"]),
            Cell(row["verdict"], row["note"]),
        ]
        for row in judged
        if text(row["verdict"])
    ]
    if "paper" in run.estimates:
        return Grid(["contrast", "estimate", "paper", "verdict"], rows, [False, True, True, False])
    rows = [[*row[:2], row[3]] for row in rows]
    return Grid(["condition", "estimate", "verdict"], rows, [False, True, False])


def gates(run: Run, *, passed: bool) -> Grid:
    """The gates that passed, or all the others: one that was not measured has not passed."""
    rows = []
    for gate in run.report.gates.to_dict("records"):
        measured = not pd.isna(gate["passed"])
        if (measured and bool(gate["passed"])) == passed:
            word = "passed" if passed else "FAILED" if measured else "NOT MEASURED"
            numbers = [_cell(gate["value"]), _cell(gate["threshold"])]
            rows.append(
                [_cell(gate["gate"]), *numbers, Cell(word, "", "good" if passed else "bad")]
            )
    return Grid(["gate", "value", "threshold", "result"], rows, [False, True, True, False])


def gate_verdict(run: Run) -> Cell:
    total, failed = len(run.report.gates), len(gates(run, passed=False).rows)
    if failed:
        return Cell(f"{failed} of {total} validity gates not passed", tone="bad")
    if total:
        return Cell(f"{total} of {total} validity gates passed", tone="good")
    return Cell("No validity gates")


def freeze_verdict(run: Run) -> Cell:
    frozen = run.manifest.frozen
    if frozen is None:
        return Cell("Not frozen before the run", "No result here is confirmatory.")
    which = f"Protocol {frozen.protocol_hash[:12]} was frozen on {frozen.frozen}."
    if run.departures:
        differing = f"These differ from it: {'; '.join(run.departures)}."
        detail = f"{which} {differing} No result here is confirmatory."
        return Cell("Did not match its frozen protocol", detail, "bad")
    return Cell("Matched its frozen protocol", which, "good")


def _cell(value: Any) -> Cell:
    return value if isinstance(value, Cell) else Cell(text(value))


def _estimate(row: dict[str, Any]) -> Cell:
    low, high = text(row["low"]), text(row["high"])
    return Cell(text(row["estimate"]) or "undefined", f"[{low}, {high}]" if low or high else "")
