"""Several runs side by side."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import pandas as pd

from bridgelens import BridgelensError, stats
from bridgelens.designs import Study
from bridgelens.errors import suggestion

from ..reporting import display, figures, pages
from ..reporting.display import Entry, Grid
from ..utils import files
from ..utils.differences import differences
from .pooled import open_run
from .run import Run

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_OF_THE_MODEL = dict.fromkeys(["model", "revision", "dtype", "chat_template_kwargs"])


def compare(*runs: Run | str | Path) -> pd.DataFrame:
    """Put the estimates of several runs in one table.

    Args:
        *runs: Finished runs, or their folders.

    Returns:
        The rows of each run's `estimates`, after a first column, `run`, that tells them apart.

    Example:
        >>> runs = [experiments.run(Counting(), model=model, n=n, progress=False) for n in (4, 8)]
        >>> experiments.compare(*runs)["n"].tolist()
        [4, 8]
    """
    return _compare(runs).estimates


def paired_tests(*runs: Run | str | Path) -> pd.DataFrame:
    """Test each later run against the first, on the cases that both ran.

    Args:
        *runs: Finished runs that differ in their model alone, or their folders.

    Returns:
        A row for each measure in each condition. Its `estimate` is the later run's minus the
        first's, with an interval and a `p`. Its `verdict` follows `p_holm`, which is corrected
        over all the rows.

    Example:
        >>> options = {"n": 16, "date": "2026-01-31", "progress": False}
        >>> blank = experiments.run(Counting(), model=probes.untrained(model), out="a", **options)
        >>> trained = experiments.run(Counting(), model=model, out="b", **options)
        >>> experiments.paired_tests(blank, trained)["verdict"].tolist()
        ['higher']
    """
    comparison = _compare(runs)
    if comparison.paired is None:
        raise BridgelensError(comparison.why_unpaired)
    return comparison.paired


def _compare(runs: Sequence[Run | str | Path]) -> Comparison:
    return Comparison([run if isinstance(run, Run) else open_run(run) for run in runs])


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
        self.terms = display.Terms.of(run.report for run in runs)

    @cached_property
    def why_unpaired(self) -> str:
        """Why no difference between the runs is tested, if none is."""
        first, *others = runs = self.runs.values()
        cases = [
            run.manifest.protocol.hashed_settings() | _OF_THE_MODEL | {"seed": run.seeds}
            for run in runs
        ]
        if unlike := [change for one in cases for change in differences(cases[0], one)]:
            return f"No difference is tested: the runs differ in more than the model ({unlike[0]})."
        if obstacle := next(filter(None, (run._obstacle for run in runs)), ""):
            return f"No difference is tested. {obstacle}"
        if not others or type(first.study).differences is Study.differences:
            return (
                "No difference is tested, since that takes two runs of a study with paired tests."
            )
        return ""

    @cached_property
    def paired(self) -> pd.DataFrame | None:
        """Each later run less the first, on the cases that both ran."""
        if self.why_unpaired:
            return None
        (name, first), *others = self.runs.items()
        found = {
            f"{k} - {name}": first.study.differences(r.trials, first.trials) for k, r in others
        }
        tests = pd.concat(found, names=["runs"]).reset_index("runs").reset_index(drop=True)
        tests["p_holm"] = stats.holm(tests["p"])
        verdicts = tests["estimate"].gt(0).map({True: "higher", False: "lower"})
        verdicts = verdicts.where(tests["p_holm"] <= 0.05, "no clear difference")
        return tests.assign(verdict=verdicts.where(tests["p"].notna(), "undecided"))

    def paired_table(self) -> Grid | None:
        if self.paired is None:
            return None
        rows = [
            {
                "condition": Entry(row["condition"], self.terms.title(row["measure"])),
                "runs": Entry(row["runs"] if len(self.runs) > 2 else ""),
                "difference": display.estimate(row, self.terms, is_difference=True),
                "cases": Entry(str(row["n"])),
                "Holm's p": Entry(display.text(row["p_holm"])),
                "verdict": Entry(row["verdict"], row["note"]),
            }
            for row in self.paired.to_dict("records")
        ]
        return Grid.of(rows, numeric=["difference", "cases", "Holm's p"])

    @property
    def paired_title(self) -> str:
        first, second, *more = self.runs
        return f"Paired differences: {'each model' if more else second} minus {first}"

    def select_estimates(self) -> pd.DataFrame:
        """The measures that were asked for, or else those of the runs' summaries, in order."""
        summarised = (measure for run in self.runs.values() for measure in display.measures(run))
        order = dict.fromkeys(self._asked or summarised)
        return pd.concat(self.estimates[self.estimates["measure"] == name] for name in order)

    def tables(self) -> dict[str, Grid]:
        """For each measure, its conditions down and the runs across."""
        by_measure = self.select_estimates().groupby("measure", sort=False)
        return {
            self.terms.title(name): display.cross_table(rows, "run", list(self.runs), self.terms)
            for name, rows in by_measure
        }

    def matrix(self) -> Grid:
        """Every verdict, with the cells down and the runs across."""
        heads = [f"{k} (earlier method)" if run._is_outdated else k for k, run in self.runs.items()]
        found = [run.verdicts for run in self.runs.values()]
        rows = [
            [Entry(cell), *(_verdict(one.get(cell, "")) for one in found)]
            for cell in dict.fromkeys(cell for one in found for cell in one.index)
        ]
        return Grid(["cell", *heads], rows, [False] * (len(heads) + 1))

    def overview(self) -> Grid:
        rows = [
            [
                Entry(label, str(run.folder)),
                Entry(run.manifest.model, f"{run.manifest.dtype}, n = {run.manifest.protocol.n}"),
                display.gate_verdict(run),
                display.freeze_verdict(run)._replace(detail=""),
            ]
            for label, run in self.runs.items()
        ]
        return Grid(["run", "model", "gates", "freeze"], rows, [False] * 4)

    def figure(self) -> Figure:
        """A panel for each measure, with a point and an interval for each condition and run."""
        from bridgelens.designs.analysis.figures import intervals

        return intervals(
            {key: row[key] for key in ("estimate", "low", "high")}
            | {"line": row["condition"], "series": row["run"]}
            | {"panel": self.terms.title(name), "unit": self.terms.units.get(name, "")}
            for name, rows in self.select_estimates().groupby("measure", sort=False)
            for row in rows.to_dict("records")
        )

    def write(self, path: Path) -> None:
        """Write the page. It replaces an earlier comparison, and nothing else."""
        if path.exists() and not (path.is_file() and _is_comparison(path.read_bytes())):
            raise BridgelensError(f"{path} is not an earlier comparison. Give --out another file.")
        with figures.style():
            figure = self.figure()
        first = next(iter(self.runs.values())).manifest.protocol.hashed_settings()
        runs = self.runs.items()
        page = pages.page(
            "comparison.html",
            runs=self.runs,
            overview=self.overview(),
            matrix=self.matrix(),
            comparison=self,
            tables=self.tables(),
            figure=figure,
            failed={label: display.gates(run, passed=False) for label, run in runs},
            changes={k: differences(first, r.manifest.protocol.hashed_settings()) for k, r in runs},
        )
        files.write(path, page)


def _verdict(text: str) -> Entry:
    return Entry(text, tone={"supported": "good", "undermined": "bad"}.get(text, ""))


def _is_comparison(content: bytes) -> bool:
    return b"<b>bridgelens compare</b>" in content


def _labels(runs: Sequence[Run]) -> list[str]:
    """The shortest names that tell the runs apart."""
    models = [Path(run.manifest.model).name for run in runs]
    names = [run.manifest.name for run in runs]
    both = [f"{name} on {model}" for name, model in zip(names, models, strict=True)]
    seeds = [f"{m}, seed {' '.join(map(str, r.seeds))}" for m, r in zip(models, runs, strict=True)]
    revisions = [
        f"{m} at {r.manifest.protocol.revision}" for m, r in zip(models, runs, strict=True)
    ]
    folders = [run.folder.resolve().name for run in runs]
    distinct = (
        x for x in (models, names, both, revisions, folders, seeds) if len(set(x)) == len(runs)
    )
    return next(distinct, [str(run.folder) for run in runs])
