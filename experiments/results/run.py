"""A finished run, opened: its rows, and the results that it stored or that follow from them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import pandas as pd

from bridgelens import BridgelensError
from bridgelens.designs import STUDIES, Artifact, Report, Section, Study

from ..config import studies, study_code
from ..datasets.tables import read_table
from ..reporting import figures, pages
from ..reporting.matrices import Matrix
from ..store import freezing
from ..store.earlier_results import read_earlier_results
from ..store.folder import MANIFEST, Folder, lock_folder
from ..store.manifest import Manifest
from ..store.stored_results import RESULTS, Results, read_results, results_text
from ..utils import files
from ..utils.differences import bullets, differences

COLUMNS = ("condition", "measure", "estimate", "low", "high", "n")
GATE_COLUMNS = ("gate", "value", "threshold", "passed")
_OUTDATED = (
    "The study's method has changed since this run. These are the results that it stored, and "
    "they may not be comparable with those of a new run."
)


class Run:
    """The folder of a finished run. An unfinished one is refused.

    Its estimates, verdicts, gates and finding are read from the folder, so they stay the same when
    the study's code changes. Nothing that a folder names is imported.

    Args:
        folder: The folder that `bridgelens run` or `experiments.run` wrote.
        study: For a study of your own: its class, `"module:Class"`, or an instance with the
            run's settings. Only `study`, `recompute` and the report's sections need it.

    Example:
        >>> _ = experiments.run(Counting(), model=model, n=8, out="counting", progress=False)
        >>> run = experiments.Run("counting")
        >>> run.trials["main"]["episode"].tolist()
        [0, 1, 2, 3, 4, 5, 6, 7]
        >>> experiments.Run("counting", Counting).recompute()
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
        """The study, with the run's settings. It is refused if its version has changed since."""
        if obstacle := self._obstacle:
            raise BridgelensError(obstacle)
        settings, given = self.manifest.protocol.settings, self._given
        if not isinstance(given, Study):
            assert self._kind is not None
            where = f"The protocol in {self.folder}"
            return studies.validate(self._kind, settings, where, "settings")
        if changes := differences(settings, studies.settings_of(given)):
            raise BridgelensError(
                f"The run in {self.folder} had other settings:{bullets(changes)}\n"
                "Give the study's class instead."
            )
        return given

    @property
    def estimates(self) -> pd.DataFrame:
        """The table that estimates.csv holds."""
        return self._results.estimates

    @property
    def report(self) -> Report:
        """The finding, gates, tables and sections that report.html shows."""
        return self._results.report

    @property
    def verdicts(self) -> pd.Series:
        """Each verdict, by the name of its cell or estimate."""
        return self._results.verdicts

    @property
    def labelled(self) -> Mapping[str, pd.DataFrame]:
        """The estimates from each imported set of outside labels."""
        return self._results.labelled

    @property
    def departures(self) -> list[str] | None:
        """How the run differs from its frozen protocol: empty if it matched, None if none was."""
        return self._results.departures

    @property
    def cautions(self) -> list[str]:
        """What a reader should know about how the rows and results were made."""
        return [*self._results.cautions, *([_OUTDATED] if self._is_outdated else [])]

    @property
    def seeds(self) -> list[int]:
        """Its seed, or those that were pooled."""
        return [self.manifest.seed]

    def recompute(self) -> None:
        """Compute the results again from the rows, and replace those in the folder.

        It is refused if the study's version has changed, and for the report of an earlier release.
        """
        if reason := self._reason_to_keep:
            raise BridgelensError(reason)
        with lock_folder(self.folder):
            self._write()

    @cached_property
    def _kind(self) -> type[Study] | None:
        """The study's class, or None for a user's study that the caller has not named."""
        name, given = self.manifest.protocol.study, self._given
        if isinstance(given, Study):
            return type(given)
        if not studies.is_own(name):
            return studies.find(name) if name in STUDIES else None
        kind = studies.find(given) if isinstance(given, str) else given
        if kind and kind.__name__ != name.rpartition(":")[2]:
            raise BridgelensError(
                f"The run in {self.folder} was made by {name}, not {kind.__name__}. Name that one."
            )
        return kind

    @cached_property
    def _is_outdated(self) -> bool:
        return self._kind is not None and not self.manifest.has_version_of(self._kind)

    @property
    def _obstacle(self) -> str:
        """Why the study's code cannot be applied to these rows, if it cannot."""
        name = self.manifest.protocol.study
        if self._kind is None and studies.is_own(name):
            return (
                f"The run in {self.folder} names code that is not part of bridgelens: {name!r}. "
                f"If you trust it, add --study {name} (in Python, study=...)."
            )
        if self._kind is None or self._is_outdated:
            return (
                f"The run in {self.folder} comes from {self.manifest.version_text} of the study "
                f"{name}, whose method has changed since, so its rows cannot be analysed again. "
                "Use the version that made it, or run the protocol into a new folder."
            )
        return ""

    @property
    def _reason_to_keep(self) -> str:
        """Why the stored results must not be replaced, if they must not."""
        if self._obstacle or not (self._is_from_earlier_release and self._page.is_file()):
            return self._obstacle
        return (
            f"An earlier release wrote {self._page}, so it is kept. To compute the results again, "
            "move that file out of the folder."
        )

    @property
    def _is_from_earlier_release(self) -> bool:
        return self.manifest.study_version is None and not (self.folder / RESULTS).exists()

    @property
    def _page(self) -> Path:
        return self.folder / "report.html"

    def _rows_hash(self) -> str:
        return self._files.rows_hash()

    @cached_property
    def _results(self) -> Results:
        """The stored results. They are computed only if a run stopped before it stored any."""
        stored = self._read_stored()
        if stored is None:
            return self._computed
        return replace(
            stored, report=replace(stored.report, sections=_Sections(self._draw_sections))
        )

    def _read_stored(self) -> Results | None:
        if self._is_from_earlier_release:
            return read_earlier_results(self.folder, self.manifest.frozen is not None)
        file = self.folder / RESULTS
        return read_results(file, self._rows_hash()) if file.is_file() else None

    def _draw_sections(self) -> Sequence[Section]:
        """The sections of a stored report, drawn from the rows and the stored estimates."""
        if self._obstacle:
            raise BridgelensError(f"The report's sections are in {self._page}. {self._obstacle}")
        return self._build_report(self.estimates).sections

    @cached_property
    def _computed(self) -> Results:
        estimates = self._prepare_estimates(self.study.estimates(self.trials))
        report = self._build_report(estimates)
        return Results(
            estimates, report, self._estimate_labels(), self._cautions(), self._departures
        )

    @cached_property
    def _departures(self) -> list[str] | None:
        if self.manifest.frozen is None:
            return None
        hashes = [attempt.code_hash for attempt in self.manifest.attempts]
        return freezing.departures(self.manifest.frozen, self.manifest, type(self.study), hashes)

    def _cautions(self) -> list[str]:
        attempts = self.manifest.attempts
        cautions = [*self.study.cautions(), *self.manifest.thinking_note]
        if sizes := self.manifest.reused:
            cautions.append(
                f"Some rows come from a run with n = {max(sizes)}. If n was raised because of what "
                "that run showed, the tests err more often than they state."
            )
        cautions += self.manifest.reading.notes if self.manifest.reading else []
        hashes = {attempt.code_hash for attempt in attempts}
        if len(hashes) > 1 or len({attempt.helpers_hash for attempt in attempts} - {None}) > 1:
            cautions.append("The study's code changed while these rows were being made.")
        elif hashes != {study_code.code_digest(type(self.study))}:
            cautions.append(
                "The study's code has changed since these rows were made, and the estimates use "
                "the changed code. For new rows, run into a new folder."
            )
        setups = [{"device": attempt.device, **attempt.versions} for attempt in attempts]
        if changes := dict.fromkeys(c for setup in setups for c in differences(setups[0], setup)):
            cautions.append(f"The run was resumed on another setup ({'; '.join(changes)}).")
        return cautions

    def _estimate_labels(self) -> dict[str, pd.DataFrame]:
        labelled = {}
        for path in sorted(self.folder.glob("labels/*.csv")):
            try:
                estimates = self.study.unblinded(self.trials, read_table(path, ["id"]))
            except BridgelensError as error:
                raise BridgelensError(f"{path} no longer fits the run; move it. {error}") from None
            labelled[path.stem] = self._prepare_estimates(estimates)
        return labelled

    def _build_report(self, estimates: pd.DataFrame) -> Report:
        with figures.style():
            report = self.study.report(self.trials, estimates.copy())
        if len(report.gates):
            _require(report.gates, GATE_COLUMNS, "gates")
        return report

    def _prepare_estimates(self, estimates: pd.DataFrame) -> pd.DataFrame:
        """Estimates in the stored layout, none prespecified unless the run matched its freeze."""
        _require(estimates, COLUMNS, "estimates")
        table = estimates.reindex(columns=list(dict.fromkeys([*COLUMNS, "note", *estimates])))
        table = table.reset_index(drop=True)
        table["note"] = table["note"].astype(object).fillna("").astype(str)
        if table["n"].dtype.kind == "f":  # one missing count would write 48 as 48.0
            table["n"] = table["n"].convert_dtypes()
        if "evidence" in table and self._departures != []:
            claimed = table["evidence"].isin(["confirmatory", "secondary"])
            why = "did not match its frozen protocol" if self._departures else "was not frozen"
            table.loc[claimed, "evidence"] = "exploratory"
            notes = table.loc[claimed, "note"] + f"; prespecified, but the run {why}"
            table.loc[claimed, "note"] = notes.str.removeprefix("; ")
        return table

    def _write(self) -> None:
        """Compute the results and write them. The caller holds the lock.

        The results of an earlier release stay as they are, and only outside labels are added.
        """
        is_kept = bool(self._reason_to_keep)
        labelled = self._estimate_labels() if is_kept else self._computed.labelled
        if labelled and not (is_kept and labelled.keys() == self.labelled.keys()):
            tables = [table.assign(labels=name) for name, table in labelled.items()]
            files.write(self.folder / "label-estimates.csv", files.csv_text(pd.concat(tables)))
        if is_kept:
            self._results = replace(self._results, labelled=labelled)
            return
        self._results = self._computed
        files.write(self.folder / "estimates.csv", files.csv_text(self.estimates))
        for name, table in _by_file(self.report.tables).items():
            files.write(self.folder / name, files.csv_text(table))
        if self.report.matrix is not None:
            for name, content in Matrix.of(self.report.matrix).files().items():
                files.write(self.folder / name, content)
        files.write(self.folder / RESULTS, results_text(self._results, self._rows_hash()))
        files.write(self._page, pages.report_page(self))


class _Sections(Sequence[Section]):
    """A report's sections, which are drawn only if they are used, since figures are not stored."""

    def __init__(self, draw: Callable[[], Sequence[Section]]) -> None:
        self._draw = cache(draw)

    def __getitem__(self, index: Any) -> Any:
        return self._draw()[index]

    def __len__(self) -> int:
        return len(self._draw())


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
