"""Tables and sentences as a reader sees them, the same on a page and in a terminal."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Real
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np
import pandas as pd

from bridgelens.designs import Report
from bridgelens.designs.analysis.measures import format_as, of_difference

if TYPE_CHECKING:
    from ..store.manifest import Manifest

_IN_ITS_UNIT = ("estimate", "low", "high", "paper", "smallest", "value", "threshold")
"""The columns that take the unit of their row's measure or gate."""


class Entry(NamedTuple):
    text: str
    detail: str = ""
    """Smaller words under the text, such as an interval."""
    tone: str = ""
    """`good`, `bad` or nothing."""


@dataclass(frozen=True)
class Grid:
    header: Sequence[str]
    rows: Sequence[Sequence[Entry]]
    numeric: Sequence[bool]
    codes: Mapping[int, str] = field(default_factory=dict)
    """The code name of each column that is headed by a plain label."""

    @classmethod
    def of(cls, rows: Sequence[Mapping[str, Entry]], numeric: Collection[str] = ()) -> Grid:
        """A table from rows with the same keys. A column that has no text is left out."""
        header = [name for name in next(iter(rows), ()) if any(row[name].text for row in rows)]
        cells = [[row[name] for name in header] for row in rows]
        return cls(header, cells, [name in numeric for name in header])


@dataclass(frozen=True)
class Terms:
    """What reports say of the names in their tables."""

    labels: Mapping[str, str] = field(default_factory=dict)
    units: Mapping[str, str] = field(default_factory=dict)
    incomparable: Collection[str] = ()

    @classmethod
    def of(cls, reports: Iterable[Report]) -> Terms:
        reports = list(reports)
        return cls(
            {name: label for report in reports for name, label in report.labels.items()},
            {name: unit for report in reports for name, unit in report.units.items()},
            {name for report in reports for name in report.incomparable},
        )

    def cell(self, name: str) -> Entry:
        """The label, over the code name if that says any more."""
        label = self.labels.get(name, name)
        return Entry(label, "" if name in (label, label.rpartition(", ")[0]) else name)

    def title(self, name: str) -> str:
        label, code, _ = self.cell(name)
        return f"{label} ({code})" if code else label

    def hide_incomparable(self, table: pd.DataFrame) -> pd.DataFrame:
        """The table with only those of the paper's figures that compare with ours."""
        if not (self.incomparable and {"measure", "paper"} <= set(table)):
            return table
        theirs = table.columns.intersection(["paper", "paper_source"])
        hidden = table["measure"].isin(self.incomparable)
        table = table.assign(**{column: table[column].mask(hidden) for column in theirs})
        return table if table["paper"].notna().any() else table.drop(columns=theirs)


PLAIN = Terms()


def text(value: Any, unit: str = "", *, bare: bool = False) -> str:
    """A cell's words. With `bare`, a number is scaled to its unit but does not name it."""
    if pd.api.types.is_scalar(value) and pd.isna(value):
        return ""
    if isinstance(value, bool | np.bool_):
        return "yes" if value else "no"
    if isinstance(value, Real):
        return format_as(value, unit, bare=bare)
    return ", ".join(map(text, value)) if isinstance(value, list | tuple) else str(value)


def grid(table: pd.DataFrame, terms: Terms = PLAIN, unit: str = "") -> Grid:
    """Any table. Its index is shown unless it only counts rows.

    A number has the unit of the measure that names its column or its row, or else `unit`.
    """
    if any(table.index.names) or table.index.dtype.kind not in "iu":
        names = [name or " " * (i + 1) for i, name in enumerate(table.index.names)]
        table = table.rename_axis(names).reset_index(allow_duplicates=True)
    table = terms.hide_incomparable(table)
    columns = [" ".join(map(str, c)) if isinstance(c, tuple) else str(c) for c in table.columns]
    numeric = [dtype.kind in "iuf" for dtype in table.dtypes]
    rows = []
    for values in table.itertuples(index=False, name=None):
        row = dict(zip(columns, values, strict=True))
        key = "measure" if "measure" in row else "gate"
        own: Any = terms.units.get(text(row.get(key)), unit)
        own = of_difference(own) if "contrast" in row else own
        rows.append(
            [
                terms.cell(value)
                if name == key and isinstance(value, str)
                else _cell(value, own if name in _IN_ITS_UNIT else terms.units.get(name, unit))
                for name, value in zip(columns, values, strict=True)
            ]
        )
    heads = [
        terms.cell(c) if number else Entry(c) for c, number in zip(columns, numeric, strict=True)
    ]
    return _grid(heads, rows, numeric)


def cross_table(
    estimates: pd.DataFrame, across: str, order: Sequence[str], terms: Terms = PLAIN
) -> Grid:
    """Estimates with their intervals: conditions down, and across the values that `order` names."""
    shown = estimates[estimates[across].isin(order)]
    if shown.duplicated(["condition", across]).any():  # only further columns tell these rows apart
        return grid(shown.reset_index(drop=True), terms)
    columns = [name for name in dict.fromkeys(order) if (shown[across] == name).any()]
    rows = []
    for condition, group in shown.groupby("condition", sort=False, dropna=False):
        cells = {row[across]: estimate(row, terms) for row in group.to_dict("records")}
        rows.append([_cell(condition), *(cells.get(name, Entry("")) for name in columns)])
    heads = [Entry("condition"), *map(terms.cell if across == "measure" else Entry, columns)]
    return _grid(heads, rows, [False] + [True] * len(columns))


class Reportable(Protocol):
    """What a finished run gives to the code that shows it."""

    manifest: Manifest

    @property
    def estimates(self) -> pd.DataFrame: ...

    @property
    def report(self) -> Report: ...

    @property
    def departures(self) -> list[str] | None: ...


def measures(run: Reportable) -> list[str]:
    return list(run.report.measures or run.estimates["measure"].unique())


def summary(run: Reportable) -> Grid:
    return cross_table(run.estimates, "measure", measures(run), Terms.of([run.report]))


def tests(run: Reportable) -> Grid:
    """The estimates to which the study gave a `verdict`, such as its contrasts."""
    terms = Terms.of([run.report])
    columns = ["condition", "measure", "estimate", "low", "high", "note", "verdict", "paper"]
    found = terms.hide_incomparable(run.estimates).reindex(columns=columns).to_dict("records")
    judged = [row for row in found if text(row["verdict"])]
    rows = [
        {
            "condition": Entry(row["condition"], terms.title(row["measure"])),
            "estimate": estimate(row, terms),
            "paper": _cell(row["paper"], terms.units.get(row["measure"], "")),
            "verdict": Entry(row["verdict"], row["note"]),
        }
        for row in judged
    ]
    return Grid.of(rows, numeric=["estimate", "paper"])


def gates(run: Reportable, *, passed: bool) -> Grid:
    """The gates that passed, or all the others: one that was not measured has not passed."""
    terms, rows = Terms.of([run.report]), []
    for gate in run.report.gates.to_dict("records"):
        measured, name = not pd.isna(gate["passed"]), text(gate["gate"])
        if (measured and bool(gate["passed"])) == passed:
            word = "passed" if passed else "FAILED" if measured else "NOT MEASURED"
            word = word if measured or pd.isna(gate["value"]) else "TOO CLOSE TO CALL"
            numbers = [
                _cell(gate[key], terms.units.get(name, "")) for key in ("value", "threshold")
            ]
            rows.append([terms.cell(name), *numbers, Entry(word, "", "good" if passed else "bad")])
    return Grid(["gate", "value", "threshold", "result"], rows, [False, True, True, False])


def gate_verdict(run: Reportable) -> Entry:
    total, failed = len(run.report.gates), len(gates(run, passed=False).rows)
    if failed:
        return Entry(f"{failed} of {total} validity gates not passed", tone="bad")
    if total:
        return Entry(f"{total} of {total} validity gates passed", tone="good")
    return Entry("No validity gates")


def freeze_verdict(run: Reportable) -> Entry:
    frozen = run.manifest.frozen
    if frozen is None:
        return Entry(
            "Not frozen before the run",
            "The settings were not fixed in advance by `bridgelens freeze`, so every result is "
            "exploratory.",
        )
    which = f"Protocol {frozen.protocol_hash[:12]} was frozen on {frozen.frozen}."
    if run.departures:
        differing = f"These differ from it: {'; '.join(run.departures)}."
        detail = f"{which} {differing} No result here is confirmatory."
        return Entry("Did not match its frozen protocol", detail, "bad")
    return Entry("Matched its frozen protocol", which, "good")


def _grid(heads: Sequence[Entry], rows: Sequence[Sequence[Entry]], numeric: Sequence[bool]) -> Grid:
    codes = {column: head.detail for column, head in enumerate(heads) if head.detail}
    return Grid([head.text for head in heads], rows, numeric, codes)


def _cell(value: Any, unit: str = "") -> Entry:
    return value if isinstance(value, Entry) else Entry(text(value, unit))


def estimate(row: dict[str, Any], terms: Terms, is_difference: bool = False) -> Entry:
    unit: Any = terms.units.get(row["measure"], "")
    unit = of_difference(unit) if is_difference or " - " in str(row["condition"]) else unit
    low, high = (text(row[end], unit, bare=True) for end in ("low", "high"))
    interval = f"[{low}, {high}]" if low or high else ""
    return Entry(text(row["estimate"], unit) or "undefined", interval)
