"""A finished run, opened: its rows, and all that follows from them without the model."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property
from pathlib import Path

import pandas as pd

from bridgelens import BridgelensError
from bridgelens.designs import Artifact, Cell, Report, Study
from bridgelens.designs.analysis import rules

from . import figures, files, freezing, pages, studies, study_code
from .differences import bullets, differences
from .folder import MANIFEST, Folder
from .manifest import Manifest
from .tables import read_table

COLUMNS = ("condition", "measure", "estimate", "low", "high", "n")
GATE_COLUMNS = ("gate", "value", "threshold", "passed")


class Run:
    """The folder of a finished run. An unfinished one is refused.

    Nothing that a folder names is imported.

    Args:
        folder: The folder that `bridgelens run` or `experiments.run` wrote.
        study: For a study of your own: its class, `"module:Class"`, or an instance with the
            run's settings. Without it, `trials` and `artifacts` still work.
    """

    def __init__(self, folder: str | Path, study: type[Study] | Study | str | None = None) -> None:
        self.folder = Path(folder).expanduser()
        if not (self.folder / MANIFEST).is_file():
            raise BridgelensError(
                f"{folder} is not a run folder: it has no {MANIFEST}. Give the folder that "
                "`bridgelens run` wrote."
            )
        self.manifest = Manifest.read(self.folder / MANIFEST)
        self._files = Folder(self.folder, self.manifest)
        self._given = study
        gaps = [(s, sum(map(len, self._files.missing(s)))) for s in self.manifest.stages]
        if any(gap or (stage.fits and not stage.artifact_hash) for stage, gap in gaps):
            state = [f"{s.name}: {s.items - gap} of {s.items} items" for s, gap in gaps]
            raise BridgelensError(
                f"The run in {folder} is unfinished, or has damaged shards:{bullets(state)}\n"
                "Give its `bridgelens run` command again to finish it."
            )

    def __repr__(self) -> str:
        return f"Run({str(self.folder)!r})"

    @cached_property
    def trials(self) -> dict[str, pd.DataFrame]:
        """Each stage's rows."""
        return {stage.name: self._files.rows(stage) for stage in self.manifest.stages}

    @cached_property
    def artifacts(self) -> dict[str, Artifact]:
        """What each stage fitted."""
        return {s.name: self._files.artifact(s) for s in self.manifest.stages if s.fits}

    @cached_property
    def study(self) -> Study:
        """The study, with the run's settings."""
        name, given = self.manifest.protocol.study, self._given
        if isinstance(given, Study):
            if changes := differences(self.manifest.protocol.settings, studies.settings_of(given)):
                raise BridgelensError(
                    f"The run in {self.folder} had other settings:{bullets(changes)}\n"
                    "Give the study's class instead."
                )
            return given
        if not studies.is_own(name):
            given = name
        elif given is None:
            raise BridgelensError(
                f"The run in {self.folder} names code that is not part of bridgelens: {name!r}. "
                f"If you trust it, add --study {name} (in Python, study=...)."
            )
        kind = studies.find(given) if isinstance(given, str) else given
        if studies.is_own(name) and kind.__name__ != name.rpartition(":")[2]:
            raise BridgelensError(
                f"The run in {self.folder} was made by {name}, not {kind.__name__}. Name that one."
            )
        settings = self.manifest.protocol.settings
        return studies.validate(kind, settings, f"The protocol in {self.folder}", "settings")

    @cached_property
    def estimates(self) -> pd.DataFrame:
        """What estimates.csv holds, computed from the rows."""
        with rules.under(self.manifest.rule):
            return self._admitted(self.study.estimates(self.trials))

    @cached_property
    def report(self) -> Report:
        """The finding, gates, figures and samples that report.html shows."""
        return self._reported()

    @property
    def verdicts(self) -> pd.Series:
        """Each verdict, by the name of its cell or estimate."""
        return verdicts(self.report, self.estimates)

    @property
    def seeds(self) -> list[int]:
        """Its seed, or those that were pooled."""
        return [self.manifest.seed]

    @cached_property
    def departures(self) -> list[str] | None:
        """How the run differs from its frozen protocol: empty if it matched, None if none was."""
        if self.manifest.frozen is None:
            return None
        hashes = [sitting.code_hash for sitting in self.manifest.sittings]
        return freezing.departures(self.manifest.frozen, self.manifest, type(self.study), hashes)

    @cached_property
    def cautions(self) -> list[str]:
        """What a reader should know about how the rows were made."""
        first, *later = self.manifest.sittings
        cautions = [*self.study.cautions(), *self.manifest.thinking_note]
        cautions += [rules.FIRST_RULE] * (self.manifest.rule == 1)
        if sizes := self.manifest.reused:
            cautions.append(
                f"Some rows come from a run with n = {max(sizes)}. If n was raised because of what "
                "that run showed, the tests err more often than they state."
            )
        cautions += self.manifest.reading.notes if self.manifest.reading else []
        today = study_code.digests(type(self.study))
        others = {s.code_hash if s.code_hash not in today else None for s in (first, *later)}
        if len(others) > 1 or len({s.helpers_hash for s in (first, *later)} - {None}) > 1:
            cautions.append("The study's code changed while these rows were being made.")
        elif any(others):
            cautions.append(
                "The study's code has changed since these rows were made. The estimates use "
                "today's code; for new rows, run into a new folder."
            )
        setups = [{"device": sitting.device, **sitting.versions} for sitting in (first, *later)]
        if changes := dict.fromkeys(c for setup in setups for c in differences(setups[0], setup)):
            cautions.append(f"The run was resumed on another setup ({'; '.join(changes)}).")
        return cautions

    @cached_property
    def labelled(self) -> dict[str, pd.DataFrame]:
        """The estimates from each imported set of outside labels."""
        labelled = {}
        for path in sorted(self.folder.glob("labels/*.csv")):
            try:
                with rules.under(self.manifest.rule):
                    estimates = self.study.unblinded(self.trials, read_table(path, ["id"]))
            except BridgelensError as error:
                raise BridgelensError(f"{path} no longer fits the run; move it. {error}") from None
            labelled[path.stem] = self._admitted(estimates)
        return labelled

    def _reported(self) -> Report:
        with figures.style(), rules.under(self.manifest.rule):
            report = self.study.report(self.trials, self.estimates.copy())
        if len(report.gates):
            _require(report.gates, GATE_COLUMNS, "gates")
        return report

    def _admitted(self, estimates: pd.DataFrame) -> pd.DataFrame:
        """Estimates in the stored layout, none prespecified unless the run matched its freeze."""
        _require(estimates, COLUMNS, "estimates")
        table = estimates.reindex(columns=list(dict.fromkeys([*COLUMNS, "note", *estimates])))
        table = table.reset_index(drop=True)
        table["note"] = table["note"].astype(object).fillna("").astype(str)
        if table["n"].dtype.kind == "f":  # one missing count would write 48 as 48.0
            table["n"] = table["n"].convert_dtypes()
        if "evidence" in table and self.departures != []:
            claimed = table["evidence"].isin(["confirmatory", "secondary"])
            why = "did not match its frozen protocol" if self.departures else "was not frozen"
            table.loc[claimed, "evidence"] = "exploratory"
            notes = table.loc[claimed, "note"] + f"; prespecified, but the run {why}"
            table.loc[claimed, "note"] = notes.str.removeprefix("; ")
        return table

    def _write(self) -> None:
        """Write all that derives from the rows. The caller holds the lock."""
        files.write(self.folder / "estimates.csv", files.csv_text(self.estimates))
        for name, table in _by_file(self.report.tables).items():
            files.write(self.folder / name, files.csv_text(table))
        if self.labelled:
            tables = [table.assign(labels=name) for name, table in self.labelled.items()]
            files.write(self.folder / "label-estimates.csv", files.csv_text(pd.concat(tables)))
        files.write(self.folder / "report.html", pages.report_page(self))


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


def _by_file(tables: Mapping[str, pd.DataFrame]) -> dict[str, pd.DataFrame]:
    """A report's tables under their file names, which some file systems compare without case."""
    taken, named = {"estimates.csv", "label-estimates.csv"}, {}
    for name, table in tables.items():
        file = f"{files.slug(name)}.csv"
        if file.casefold() in taken:
            raise BridgelensError(
                f"The study's table {name!r} would overwrite {file}. Give it another name in "
                "`Report.tables`. The trial rows are kept."
            )
        taken.add(file.casefold())
        named[file] = table
    return named


def _require(table: pd.DataFrame, columns: tuple[str, ...], what: str) -> None:
    if missing := [name for name in columns if name not in getattr(table, "columns", ())]:
        raise BridgelensError(
            f"The study's {what} have no column {missing[0]!r}. Return a DataFrame with the "
            f"columns {', '.join(columns)}. The trial rows are kept."
        )
