"""The results of a run from a release that wrote no results.json.

Its estimates and tables are in CSV files. Its finding and gates are only in report.html, where all
text is escaped, so that the page's own tags can be found with regular expressions.
"""

from __future__ import annotations

import html
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from bridgelens import BridgelensError
from bridgelens.designs import Cell, Report

from ..utils import files
from .stored_results import Results

_NO_PAGE = "This folder has no report.html, which held the run's finding and validity gates."
_DEPARTURES = r".* These differ from it: (.*)\. No result here is confirmatory\."
_TEXT = r"([^<]*)(?:<small>([^<]*)</small>)?"
"""A cell's text, and the smaller words under it."""


def read_earlier_results(folder: Path, is_frozen: bool) -> Results | None:
    """What the folder's files say, or None if the run's analysis was never written."""
    tables = {file.stem: file for file in sorted(folder.glob("*.csv"))}
    if "estimates" not in tables:
        return None
    estimates, labelled = _estimates(tables.pop("estimates")), {}
    if labels_file := tables.pop("label-estimates", None):
        by_name = _estimates(labels_file).groupby("labels", sort=False)
        labelled = {k: rows.drop(columns="labels").reset_index(drop=True) for k, rows in by_name}
    # A user may have saved other CSV files in the folder, which need not be readable.
    further = {name: table for name, file in tables.items() if (table := _csv(file)) is not None}

    file = folder / "report.html"
    page = file.read_text("utf-8", errors="replace") if file.is_file() else ""
    head = _part(page, "<header", "</header>")
    summary = _find(rf'<th class="number">{_TEXT}', _part(page, '<h2 id="summary">', "</thead>"))
    labels = {code or label: label for label, code in summary}
    report = Report(
        finding=next(iter(_find("<h1>([^<]*)", head)), [_NO_PAGE])[0],
        gates=_gates(_part(page, '<h2 id="gates">', "<h2")),
        measures=[name for name in labels if name in set(estimates["measure"])],
        matrix=_matrix(head) if page else _matrix_from_tables(further),
        tables=further,
        breaches=[text for (text,) in _find("<li>([^<]*)", head)],
        labels=labels,
    )
    cautions = [text for (text,) in _find('<p class="caution">([^<]*)', head)]
    departures: list[str] | None = None
    if is_frozen and ">Matched its frozen protocol<" in head:
        departures = []
    elif is_frozen:
        told = re.fullmatch(_DEPARTURES, cautions.pop(0), re.DOTALL) if cautions else None
        departures = told[1].split("; ") if told else ["unknown, since report.html is missing"]
    return Results(estimates, report, labelled, cautions, departures)


def read_probe_columns(settings: Mapping[str, Any]) -> tuple[dict[str, str], str]:
    """A probe run's columns and form. The first release has them only in a sentence."""
    if "form" in settings:
        return settings["columns"], settings["form"]
    source = settings.get("source", "")
    patterns = {"label": r"examples of '(.+?)'\.", "span": r"The column '(.+?)' says where"}
    columns = {
        role: m[1] for role, pattern in patterns.items() if (m := re.search(pattern, source))
    }
    if "span" in columns or re.search("its own type|the labelled words", source):
        return columns, "parts of texts"
    return columns, "whole texts" if "There are no types" in source else ""


def _csv(file: Path) -> pd.DataFrame | None:
    names: Any = dict.fromkeys(["condition", "measure", "note", "labels"], str)
    try:
        return pd.read_csv(file, dtype=names, keep_default_na=False, na_values=[""]).map(
            files.unescape_cell
        )
    except ValueError:
        return None


def _estimates(file: Path) -> pd.DataFrame:
    table = _csv(file)
    if table is None or not {"condition", "measure", "estimate", "n", "note"} <= set(table):
        raise BridgelensError(f"{file} is damaged. Restore it from a copy.")
    counts = table["n"].convert_dtypes() if table["n"].dtype.kind == "f" else table["n"]
    texts = {name: table[name].astype(object).fillna("") for name in ("condition", "note")}
    return table.assign(n=counts, **texts)


def _gates(part: str) -> pd.DataFrame:
    """The page shows rounded numbers, so each value and threshold stays the text that it shows."""
    cells = _find(f"<tr>{f'<td[^>]*>{_TEXT}</td>' * 4}", part)
    outcomes = {"passed": True, "FAILED": False}
    rows = [
        (code or label, value or None, threshold or None, outcomes.get(outcome))
        for label, code, value, _, threshold, _, outcome, _ in cells
    ]
    gates = pd.DataFrame(rows, columns=["gate", "value", "threshold", "passed"])
    return gates.astype({"passed": "boolean"})


def _matrix(head: str) -> pd.DataFrame | None:
    columns = [name for (name,) in _find('<th scope="col">([^<]*)', head)]
    rows = {
        html.unescape(row.partition("<")[0]): [
            Cell(text, detail, tone=tone or "none")  # type: ignore[arg-type]
            for tone, text, detail in _find(rf'<td class="(\w*)"><a[^>]*>{_TEXT}', row)
        ]
        for row in head.split('<th scope="row">')[1:]
    }
    return pd.DataFrame.from_dict(rows, "index", columns=columns) if rows else None


def _matrix_from_tables(tables: dict[str, pd.DataFrame]) -> pd.DataFrame | None:
    """R/U/S/I and the channel audit wrote their verdicts to a CSV file too."""
    if {"feature", "condition", "verdict"} <= set(listed := tables.get("verdicts", pd.DataFrame())):
        words = listed.set_index(["feature", "condition"])["verdict"].unstack(sort=False)
    elif {"condition", "basis"} <= set(card := tables.get("scorecard", pd.DataFrame())):
        words = card.set_index("condition").drop(columns="basis")
    else:
        return None
    return words.fillna("").map(Cell)


def _part(page: str, start: str, end: str) -> str:
    return page.partition(start)[2].partition(end)[0]


def _find(pattern: str, part: str) -> list[list[str]]:
    """The groups of each match, as plain text."""
    return [[*map(html.unescape, match.groups(""))] for match in re.finditer(pattern, part)]
