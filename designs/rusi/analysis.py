"""The estimates behind each cell of the matrix, and those of concept injection."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from math import isnan, nan
from typing import Any, ClassVar

import pandas as pd

from bridgelens import stats

from ..analysis.effects import Effect
from ..analysis.estimates import Row, row
from ..analysis.pooling import Frames
from ..analysis.sequential import SequentialAnalysis, looks
from ..analysis.verdicts import Judged
from . import injection, introspection
from .config import RusiConfig
from .verdicts import INTEGRATION, CellResult, Judge


class RusiAnalysis(SequentialAnalysis):
    """Each cell has cases of its own, so there are no `values`, and every row is a further one.

    Attributes:
        cells: The result of each cell, by feature and condition.
        injected: The result of each test of concept injection, by its name.
    """

    columns: ClassVar[Mapping[str, Any]] = {
        "smallest": nan,
        "p_above": nan,
        "p_below": nan,
        "verdict": "",
    }

    def __init__(self, study: RusiConfig, trials: Frames) -> None:
        self.study, self.trials = study, trials
        self.cells, self.injected = (
            Judge(study, trials).results,
            introspection.verdicts(study, trials),
        )
        sizes = [int(rows["most_cases"].max()) for rows in trials.values() if "case" in rows]
        self.size = max(sizes, default=0)
        self.n_looks = len(looks(self.size)) if study.stop_early else 1
        gates = {gate.name: gate for found in self.cells.values() for gate in found.gates}
        super().__init__({}, {}, gates.values())

    def deciding_effects(self) -> dict[tuple[str, str], Effect]:
        """Each contrast that a cell tested, on all the cases that were run."""
        found = {}
        for key, result in self.cells.items():
            for step, _ in result.read:
                feature = step.name.partition("-whose")[0] if key == INTEGRATION else key[0]
                for effect in step.contrasts(self.trials[step.name]) if step.contrasts else ():
                    found[f"{feature} {key[1]}", effect.name] = effect
        return found

    def further_rows(self) -> Iterator[Row]:
        for key, found in self.cells.items():
            yield from _cell_rows(" ".join(key), found)
        if not self.injected:
            return
        for found in self.injected.values():
            yield _test_row(injection.STAGE, found.contrasts[0]) | {"verdict": found.verdict}
        right = self.trials[introspection.STAGE].groupby("concept")["ten_right"].mean()
        described = {"right_of_ten": stats.rate(right)}
        described |= injection.describe(self.trials[injection.STAGE])
        described |= {g.measure: g.found for one in self.injected.values() for g in one.gates}
        yield from (row(injection.STAGE, *one) for one in described.items())

    def estimates(self) -> pd.DataFrame:
        table = super().estimates()
        return table if self.injected else table.drop(columns="verdict")


def _cell_rows(cell: str, found: CellResult) -> Iterator[Row]:
    if found.deciding:
        yield _test_row(cell, found.deciding) | {"measure": "effect"}
    yield from (_test_row(cell, contrast) for contrast in found.contrasts)
    described = [(gate.condition, {gate.measure: gate.found}) for gate in found.gates]
    described += [(step.name, step.describe(rows)) for step, rows in found.read if step.describe]
    named = {
        f"{stage.partition('-whose-')[0]} {name}" if cell == "integration I" else name: value
        for stage, some in described
        for name, value in some.items()
    }
    yield from (row(cell, *one) for one in named.items())


def _test_row(cell: str, contrast: Judged) -> Row:
    effect = contrast.effect
    above, below = (nan, nan) if isnan(contrast.found.low) else effect.p
    test = {"smallest": effect.smallest, "p_above": above, "p_below": below}
    return row(cell, effect.name, contrast.found, **test)
