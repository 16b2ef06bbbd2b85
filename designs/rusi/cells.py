"""The features' stages and cells, put together."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from itertools import starmap
from math import nan

import pandas as pd

from bridgelens import stats

from ..analysis.estimates import Row, row, table
from ..patching.procedure import Procedure
from ..study import Stage
from . import injection, integration
from .borrowed import Conciliation, Narratization
from .paired import Frames, Paired
from .study import SELF, Rusi
from .verdicts import SUPPORTED, Evidence, Key, Verdict, judge

INTEGRATION = ("integration", "I")
_TEST = ("smallest", "p_above", "p_below")
_DESIGNS = {"narratization": Narratization, "conciliation": Conciliation}


def stages(study: Rusi, n: int, seed: int) -> list[Stage]:
    procedure = Procedure(study.probe, depths=study.depths, randoms=study.randoms, seed=seed)
    found = [stage for tests in _tests(study) for stage in tests.stages(n, procedure)]
    if SELF in study.chosen:
        found.append(injection.stage(n, study.injection_gain, procedure))
    return found + integration.stages(study.chosen, n, procedure)


def judged(study: Rusi, trials: Frames) -> dict[Key, tuple[Evidence, Verdict]]:
    cells = {
        (tests.name, condition): cell
        for tests in _tests(study)
        for condition, cell in tests.cells(trials).items()
    }
    if SELF in study.chosen:
        rows = trials[injection.STAGE]
        cells[SELF, "S"] = injection.beside(cells[SELF, "S"], rows, study.injection_gain)
    # I's own test depends on which features pass, so at first it only counts toward the family.
    cells[INTEGRATION] = Evidence("", settled=("", ""))
    verdicts = judge(cells, study.alpha, study.gates)
    # Its p can then ease Holm's correction, and a feature that passes by that must not be left out.
    for _ in range(2):
        passing = _passing(verdicts)
        cells[INTEGRATION] = integration.cell(study, trials, verdicts)
        verdicts = judge(cells, study.alpha, study.gates)
        if _passing(verdicts) == passing:
            break
    return {key: (cell, verdicts[key]) for key, cell in cells.items()}


def estimates(study: Rusi, trials: Frames) -> pd.DataFrame:
    cells = judged(study, trials).items()
    rows = (one for key, found in cells for one in _measures(" ".join(key), *found))
    return table(rows, *_TEST)


def _tests(study: Rusi) -> list[Paired]:
    return [_DESIGNS.get(name, Paired)(study, name, f) for name, f in study.chosen.items()]


def _passing(verdicts: Mapping[Key, Verdict]) -> list[Key]:
    return [key for key, found in verdicts.items() if key[1] == "R" and found.verdict == SUPPORTED]


def _measures(name: str, cell: Evidence, verdict: Verdict) -> Iterator[Row]:
    def one(measure: str, found: stats.Estimate, *test: float) -> Row:
        return row(name, measure, found) | dict(zip(_TEST, test, strict=False))

    if not cell.settled:
        yield one("effect", verdict.effect, nan, *verdict.p)
        yield from (one(c.name, c.estimate, c.smallest, *c.p) for c in cell.contrasts)
    yield from starmap(one, cell.beside.items())
    if cell.baseline:
        yield one("baseline", cell.baseline)
