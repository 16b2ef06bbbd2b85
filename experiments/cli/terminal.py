"""The tables and summaries that the command line prints."""

from __future__ import annotations

import re
import textwrap
from datetime import timedelta
from typing import TYPE_CHECKING

from rich import box
from rich.cells import cell_len
from rich.console import Console
from rich.table import Table
from rich.text import Text

from ..utils.console import literal, say

if TYPE_CHECKING:
    from pandas import DataFrame

    from ..reporting.display import Entry, Grid
    from ..results.comparison import Comparison
    from ..results.run import Run

_TONES = {"good": "green", "bad": "bold red", "open": "yellow", "none": "dim", "": ""}
_NARROWEST = 12


def show(grid: Grid) -> None:
    """Print a table, in several parts if its numbers would not fit side by side."""
    console = Console()
    heads = [_head(grid, i) for i in range(len(grid.header))]
    widths = [
        2 + max(map(cell_len, [*head.plain.split("\n"), *_parts(grid, i)]))
        for i, head in enumerate(heads)
    ]
    keys = list(range(grid.numeric.index(True) if any(grid.numeric) else len(widths)))
    parts: list[list[int]] = [[]]
    for i in range(len(keys), len(widths)):
        too_wide = sum(widths[j] for j in (*keys, *parts[-1], i)) > console.width
        if too_wide and parts[-1] and all(grid.numeric[len(keys) :]):
            parts.append([])
        parts[-1].append(i)
    for part in parts:
        table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
        for i in (*keys, *part):
            table.add_column(
                heads[i],
                justify="right" if grid.numeric[i] else "left",
                no_wrap=grid.numeric[i],
                overflow="fold",
            )
        for row in grid.rows:
            table.add_row(*(_cell(row[i]) for i in (*keys, *part)))
        console.print(table, "")


def show_table(table: DataFrame) -> None:
    from ..reporting.display import grid

    show(grid(table))


def show_run(run: Run) -> None:
    from ..reporting import display
    from ..reporting.matrices import Matrix

    manifest = run.manifest
    say(f"\n{manifest.name} on {manifest.model}, n = {manifest.protocol.n}\n", "dim")
    if matrix := run.report.matrix is not None and Matrix.of(run.report.matrix):
        show(matrix.grid())
    if not (matrix and matrix.tells_all):
        show(display.summary(run))
    if (tests := display.tests(run)).rows:
        show(tests)
    if len(run.seeds) > 1 and len(by_seed := run.report.tables["seeds"]):
        show_table(by_seed)
    _show_checks(run)
    frozen = display.freeze_verdict(run)
    say(f"{frozen.text}. {frozen.detail}", _TONES[frozen.tone] or "dim")
    say(f"\n{run.report.finding}\n", "bold")
    for breach in run.report.breaches:
        say(f"Threshold missed: {breach}", _TONES["bad"])
    say(f"Report: {run.folder / 'report.html'}")


def show_finding(run: Run) -> None:
    """A run without its tables: the finding, a sentence to a line, and what limits it."""
    say("\n" + re.sub(r"(?<=\.) (?=[A-Z])", "\n", run.report.finding) + "\n", "bold")
    _show_checks(run)
    say(f"Report, with every site and baseline: {run.folder / 'report.html'}")


def _show_checks(run: Run) -> None:
    from ..reporting import display

    gates = display.gate_verdict(run)
    say(f"{gates.text}.", _TONES[gates.tone])
    if (failed := display.gates(run, passed=False)).rows:
        show(failed)
    for caution in run.cautions:
        say(caution, "yellow")


def show_comparison(comparison: Comparison, estimates: bool = True) -> None:
    for name, table in comparison.tables().items() if estimates else ():
        say(name, "bold")
        show(table)
    if (matrix := comparison.matrix()).rows:
        say("Verdicts", "bold")
        show(matrix)
    if paired := comparison.paired_table():
        say(comparison.paired_title, "bold")
        show(paired)
    show(comparison.overview())
    for label, run in comparison.runs.items():
        for caution in run.cautions:
            say(f"{label}: {caution}", "yellow")
    if comparison.why_unpaired:
        say(comparison.why_unpaired, "dim")


def show_forecast(forecast: DataFrame) -> None:
    from ..reporting.display import Entry, Grid

    total = forecast.agg({"items": "sum", "tokens": "sum", "memory": "max", "seconds": "sum"})
    rows = [
        [
            Entry(row.get("stage", "in all")),
            Entry(f"{row['items']:,.0f}"),
            Entry(f"{row['batch_size']:,.0f}" if "batch_size" in row else ""),
            Entry(f"{row['tokens']:,.0f}"),
            Entry(f"{row['memory'] / 1e9:.1f} GB"),
            Entry(str(timedelta(seconds=round(row["seconds"])))),
        ]
        for row in [*forecast.to_dict("records"), total.to_dict()]
    ]
    header = ["stage", "items", "batch size", "tokens", "memory", "time"]
    show(Grid(header, rows, [False] + [True] * 5))
    say("This forecast comes from a few items of each stage. It supposes that none stops early.")
    say("Memory is the most that a worker needs on any one device, including the model.")
    say("Loading, fits and the report take time on top. Nothing was written.")


def _parts(grid: Grid, column: int) -> list[str]:
    return [part for row in grid.rows for part in row[column][:2]]


def _head(grid: Grid, column: int) -> Text:
    """A plain label is wrapped to the width that its column needs anyway."""
    if not (code := grid.codes.get(column)):
        return literal(grid.header[column])
    width = max(map(cell_len, [code, *_parts(grid, column)]))
    label = textwrap.fill(grid.header[column], max(width, _NARROWEST), break_long_words=False)
    return Text.assemble(literal(label), literal(f"\n{code}", "not bold dim"))


def _cell(cell: Entry) -> Text:
    detail = [literal(f"\n{cell.detail}", "dim")] if cell.detail else []
    return Text.assemble(literal(cell.text, _TONES[cell.tone]), *detail)
