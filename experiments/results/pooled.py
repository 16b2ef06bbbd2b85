"""Runs that differ in their seed alone, analysed as one."""

from __future__ import annotations

import json
import os
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import pandas as pd

from bridgelens import BridgelensError
from bridgelens.designs import Artifact, MeasuredStudy, Report, Section, Study
from bridgelens.designs.analysis.pooling import stack_seeds
from bridgelens.tools.identity import digest

from ..store.stored_results import verdicts
from ..utils import files
from ..utils.differences import bullets, differences
from .run import Run

POOLED = "pooled.json"
FORMAT = 2
"""A folder of format 1 has no results.json."""
_OPEN = ("not established", "not testable", "borderline", "no clear difference", "undecided")
_BY_SEED = (
    "Each seed drew its own cases and fitted its own probes, and is a run of its own. The pooled "
    "verdict tests all of their cases together, and is the one to report. A seed that failed a "
    "task has no cases in the tests that rest on it."
)


class Pooled(Run):
    """Runs that differ in their seed alone, analysed as one.

    Args:
        runs: Two or more.
        folder: Where its report is written.
    """

    def __init__(self, runs: Sequence[Run], folder: str | Path = ".") -> None:
        self.runs = {run.manifest.seed: run for run in runs}
        if len(self.runs) < max(2, len(runs)):
            raise BridgelensError("Pooling takes two or more runs, each with a seed of its own.")
        _require_alike(runs, ignored={"code", "helpers", "model_hashes"})
        self.folder, self._given = Path(folder), runs[0]._given
        self.manifest = runs[0].manifest.model_copy(update={"frozen": None})

    @cached_property
    def trials(self) -> dict[str, pd.DataFrame]:
        """The rows of all seeds. Without the study's code, each keeps its own episode numbers."""
        by_seed = {seed: run.trials for seed, run in self.runs.items()}
        return dict(stack_seeds(by_seed, ()) if self._obstacle else self.study.pooled(by_seed))

    @cached_property
    def artifacts(self) -> dict[str, Artifact]:
        raise BridgelensError("Each seed has artifacts of its own. Look in `runs[seed].artifacts`.")

    @property
    def seeds(self) -> list[int]:
        return list(self.runs)

    @cached_property
    def _is_outdated(self) -> bool:
        kind = self._kind
        return kind is not None and not all(
            r.manifest.has_version_of(kind) for r in self.runs.values()
        )

    @property
    def _is_from_earlier_release(self) -> bool:
        file = self.folder / POOLED
        runs = self.runs.values()
        if not (file.is_file() and all(run.manifest.study_version is None for run in runs)):
            return False
        return _listing(file) == (1, self._places)

    @property
    def _places(self) -> list[str]:
        """The seeds' folders, as pooled.json lists them."""
        folders = (os.path.relpath(run.folder, self.folder) for run in self.runs.values())
        return [Path(folder).as_posix() for folder in folders]

    def _rows_hash(self) -> str:
        return digest([run._rows_hash() for run in self.runs.values()])

    def _estimate_labels(self) -> dict[str, pd.DataFrame]:
        return {}

    def _cautions(self) -> list[str]:
        return list(dict.fromkeys(one for run in self.runs.values() for one in run._cautions()))

    def _build_report(self, estimates: pd.DataFrame) -> Report:
        pooled = super()._build_report(estimates)
        columns = {f"seed {seed}": run._computed.verdicts for seed, run in self.runs.items()}
        table = pd.DataFrame({"pooled": verdicts(pooled, estimates), **columns})
        firm = table[list(columns)].where(~table.isin(_OPEN))
        clash = list(table.index[firm.nunique(axis=1) > 1])
        agreement = f" Seeds reach unlike verdicts on {', '.join(clash)}." if clash else ""
        listed = table.rename_axis("cell").reset_index()
        return replace(
            pooled,
            finding=f"Pooled over {len(self.runs)} seeds. {pooled.finding}{agreement}",
            sections=[Section("By seed", _BY_SEED, table=listed, name="seeds"), *pooled.sections],
            tables={**pooled.tables, "seeds": listed},
        )

    def _write(self) -> None:
        if not self._reason_to_keep:
            listing = {"format": FORMAT, "runs": self._places}
            files.write(self.folder / POOLED, json.dumps(listing, indent=2) + "\n")
            super()._write()


def pool(*runs: Run | str | Path) -> Run:
    """Analyse several seeds of one protocol together. Nothing is written.

    Args:
        *runs: Two or more finished runs that differ in their seed alone, or their folders.

    Returns:
        A `Run` whose `estimates`, `verdicts` and `report` rest on the cases of all the seeds.

    Example:
        >>> options = {"model": model, "n": 8, "progress": False}
        >>> runs = [experiments.run(Counting(), seed=seed, **options) for seed in (0, 1)]
        >>> experiments.pool(*runs).estimates["n"].tolist()
        [16]
    """
    pooled = Pooled([run if isinstance(run, Run) else Run(run) for run in runs])
    _require_alike(list(pooled.runs.values()))
    require_new_items(pooled.study, pooled.manifest.protocol.n, pooled.seeds)
    pooled._results = pooled._computed  # It has no folder of its own to read them from.
    return pooled


def _require_alike(runs: Sequence[Run], ignored: Collection[str] = ()) -> None:
    def made_with(run: Run) -> dict[str, object]:
        found = run.manifest.protocol.hashed_settings() | run.manifest.made_with
        return found | dict.fromkeys(["seed", *ignored])

    for run in runs:
        if changes := differences(made_with(runs[0]), made_with(run)):
            raise BridgelensError(
                f"{runs[0].folder} and {run.folder} differ in more than their seed:"
                f"{bullets(changes)}\nSet them side by side with `bridgelens compare`."
            )


def require_new_items(study: Study, n: int, seeds: Sequence[int]) -> None:
    """Our own studies cluster what recurs. A user's would count it as a new episode."""
    first: dict[str, int] = {}
    for seed in seeds if getattr(type(study), "analyse", None) is MeasuredStudy.analyse else ():
        for item in study.stages(n, seed)[-1].items:
            if (other := first.setdefault(digest(item), seed)) != seed:
                raise BridgelensError(
                    f"Seeds {other} and {seed} both draw the item {item!r:.60}, which pooling "
                    "would count twice. Raise n in one run, or draw new items from each seed."
                )


def open_run(folder: str | Path, study: type[Study] | Study | str | None = None) -> Run:
    """The run in a folder, or the pooled seeds that it lists."""
    file = Path(folder).expanduser() / POOLED
    if not file.is_file():
        return Run(folder, study)
    return Pooled([Run(file.parent / name, study) for name in _listing(file)[1]], file.parent)


def _listing(file: Path) -> tuple[int, list[str]]:
    """The format of a pooled.json, and the folders that it lists."""
    with files.open_json(file, FORMAT, "Give the run's command again.") as listing:
        return listing["format"], list(map(os.fspath, listing["runs"]))
