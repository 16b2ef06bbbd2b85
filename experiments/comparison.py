"""Several runs side by side."""

from __future__ import annotations

import math
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import pandas as pd

from bridgelens import BridgelensError
from bridgelens.errors import suggestion

from . import display, figures, files, pages
from .differences import differences
from .display import Cell, Grid
from .results import Run

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MARKERS = "osD^vPX*"


def compare(*runs: Run | str | Path) -> pd.DataFrame:
    """The estimates of several runs in one table, whose first column, `run`, tells them apart."""
    return Comparison([run if isinstance(run, Run) else Run(run) for run in runs]).estimates


class Comparison:
    def __init__(self, runs: Sequence[Run], measures: Sequence[str] = ()) -> None:
        if not runs:
            raise BridgelensError("There is nothing to compare. Give at least one run folder.")
        if len({run.folder.resolve() for run in runs}) < len(runs):
            raise BridgelensError("One run folder is given twice. Give each once.")
        self.runs = dict(zip(_labels(runs), runs, strict=True))
        joined = pd.concat(
            {label: run.estimates for label, run in self.runs.items()}, names=["run"]
        )
        self.estimates = joined.reset_index("run").reset_index(drop=True)
        known = list(self.estimates["measure"].unique())
        for measure in measures:
            if measure not in known:
                raise BridgelensError(
                    f"No run has the measure {measure!r}.{suggestion(measure, known)} "
                    f"They have {', '.join(known)}."
                )
        self._asked = measures

    def shown(self) -> pd.DataFrame:
        """The measures that were asked for, or else those of the runs' summaries, in order."""
        summarised = (measure for run in self.runs.values() for measure in display.measures(run))
        order = dict.fromkeys(self._asked or summarised)
        return pd.concat(self.estimates[self.estimates["measure"] == name] for name in order)

    def tables(self) -> dict[str, Grid]:
        """For each measure, its conditions down and the runs across."""
        by_measure = self.shown().groupby("measure", sort=False)
        return {name: display.crossed(rows, "run", list(self.runs)) for name, rows in by_measure}

    def overview(self) -> Grid:
        rows = [
            [
                Cell(label, str(run.folder)),
                Cell(run.manifest.model, f"{run.manifest.dtype}, n = {run.manifest.protocol.n}"),
                display.gate_verdict(run),
                display.freeze_verdict(run)._replace(detail=""),
            ]
            for label, run in self.runs.items()
        ]
        return Grid(["run", "model", "gates", "freeze"], rows, [False] * 4)

    def figure(self) -> Figure:
        """A panel for each measure, with a point and an interval for each condition and run."""
        from matplotlib.figure import Figure
        from matplotlib.lines import Line2D

        shown = self.shown().astype({"estimate": float, "low": float, "high": float})
        measures, conditions = (list(shown[key].unique()) for key in ("measure", "condition"))
        down = max(1, math.ceil(len(measures) / 3))
        across = max(1, math.ceil(len(measures) / down))
        height = down * (0.7 + len(conditions) * (0.14 + 0.11 * len(self.runs))) + 0.5
        figure = Figure(figsize=(2.2 + 2.5 * across, height), layout="constrained")
        panels = figure.subplots(down, across, sharey=True, squeeze=False).flatten()
        looks = {
            label: (figures.COLOURS[i % len(figures.COLOURS)], _MARKERS[i % len(_MARKERS)])
            for i, label in enumerate(self.runs)
        }
        for panel, measure in zip(panels, measures, strict=False):
            for i, (label, (colour, marker)) in enumerate(looks.items()):
                rows = shown[(shown["measure"] == measure) & (shown["run"] == label)]
                shift = 0.7 * ((i + 0.5) / len(looks) - 0.5)
                y = [conditions.index(condition) + shift for condition in rows["condition"]]
                panel.hlines(y, rows["low"], rows["high"], color=colour, linewidth=1.3)
                panel.plot(rows["estimate"], y, marker, color=colour, markersize=4.5)
            for band in range(0, len(conditions), 2):
                panel.axhspan(band - 0.5, band + 0.5, color="#f2f4f7", linewidth=0, zorder=0)
            panel.set_title(measure)
        for panel in panels[len(measures) :]:
            panel.remove()
        panels[0].set_yticks(range(len(conditions)), conditions)
        panels[0].set_ylim(len(conditions) - 0.5, -0.5)
        keys = [Line2D([], [], color=colour, marker=marker) for colour, marker in looks.values()]
        figure.legend(keys, list(looks), loc="outside upper center", ncols=min(3, len(keys)))
        return figure

    def write(self, path: Path) -> None:
        """Write the page. It replaces an earlier comparison, and nothing else."""
        if path.exists() and not (path.is_file() and _is_comparison(path.read_bytes())):
            raise BridgelensError(f"{path} is not an earlier comparison. Give --out another file.")
        with figures.style():
            figure = self.figure()
        first = next(iter(self.runs.values())).manifest.protocol.essence()
        runs = self.runs.items()
        page = pages.page(
            "comparison.html",
            runs=self.runs,
            overview=self.overview(),
            tables=self.tables(),
            figure=figure,
            failed={label: display.gates(run, passed=False) for label, run in runs},
            changes={k: differences(first, run.manifest.protocol.essence()) for k, run in runs},
        )
        files.write(path, page)


def _is_comparison(content: bytes) -> bool:
    return b"<b>bridgelens compare</b>" in content


def _labels(runs: Sequence[Run]) -> list[str]:
    """The shortest names that tell the runs apart."""
    models = [Path(run.manifest.model).name for run in runs]
    names = [run.manifest.name for run in runs]
    both = [f"{name} on {model}" for name, model in zip(names, models, strict=True)]
    folders = [run.folder.resolve().name for run in runs]
    distinct = (x for x in (models, names, both, folders) if len(set(x)) == len(runs))
    return next(distinct, [str(run.folder) for run in runs])
