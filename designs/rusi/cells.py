"""The features' stages and cells, put together."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import starmap
from math import nan

import pandas as pd

from bridgelens import stats

from ..analysis.effects import Effect
from ..analysis.estimates import Row, row, table
from ..analysis.pooling import Frames
from ..analysis.verdicts import UNTESTABLE
from ..patching.procedure import Procedure
from ..study import Stage
from . import injection, integration, introspection
from .borrowed import Conciliation, Narratization
from .paired import Paired
from .study import SELF, Rusi
from .verdicts import SUPPORTED, Evidence, Key, Verdict, judge

INTEGRATION = ("integration", "I")
_TEST = ("smallest", "p_above", "p_below")
_DESIGNS = {"narratization": Narratization, "conciliation": Conciliation}


def stages(study: Rusi, n: int, seed: int) -> list[Stage]:
    how = {"depths": study.depths, "randoms": study.randoms, "seed": seed}
    procedure = Procedure(study.probe, None, refits=16, untrained=True, **how)
    found = [stage for tests in _tests(study) for stage in tests.stages(n, procedure)]
    if SELF in study.chosen and study.injection:
        found += [
            kit.stage(n, study.injection_gain, procedure, study.injection_depth)
            for kit in (injection, introspection)
        ]
    return found + integration.stages(study, n, procedure)


def judged(study: Rusi, trials: Frames) -> dict[Key, tuple[Evidence, Verdict]]:
    cells = {
        (tests.name, condition): cell
        for tests in _tests(study)
        for condition, cell in tests.cells(trials).items()
    }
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


def deciding(study: Rusi, trials: Frames) -> dict[str, Effect]:
    """The contrasts of the cells that can be tested, with what a larger run can draw on."""
    cells, features = judged(study, trials), {tests.name: tests for tests in _tests(study)}
    verdicts = {key: verdict for key, (_, verdict) in cells.items()}
    contrasts = {}
    for (name, condition), (cell, _) in cells.items():
        if name in features:
            available = features[name].available(condition)
            contrasts[name, condition] = [replace(c, available=available) for c in cell.contrasts]
    contrasts[INTEGRATION] = integration.possible(study, trials, verdicts)
    return {
        f"{' '.join(key)} ({contrast.name})": contrast
        for key, some in contrasts.items()
        for contrast in some
        if verdicts[key].verdict != UNTESTABLE
    }


def injected(study: Rusi, trials: Frames) -> dict[str, Verdict]:
    """The verdicts on the tests of injection, which are a family of their own."""
    if introspection.STAGE not in trials:
        return {}
    rows, least = trials[introspection.STAGE], study.smallest.patch
    effects = introspection.effects(rows, least)
    tests = {(name, ""): Evidence("", [effect]) for name, effect in effects.items()}
    # An effect shows that the model can follow the question. The lack of one needs the gate.
    found, gates = judge(tests, study.alpha, True), introspection.gates(rows, least)
    for (name, _), test in tests.items():
        if name in gates and found[name, ""].verdict != SUPPORTED:
            tests[name, ""] = replace(test, gates={"the effect of a written thought": gates[name]})
    return {name: one for (name, _), one in judge(tests, study.alpha, study.gates).items()}


def estimates(study: Rusi, trials: Frames) -> pd.DataFrame:
    cells = judged(study, trials).items()
    rows = [one for key, found in cells for one in _measures(" ".join(key), *found)]
    if tests := injected(study, trials):
        for name, found in tests.items():
            test = dict(zip(_TEST, (study.smallest.patch, *found.p), strict=True))
            rows.append(row(injection.STAGE, name, found.effect, **test, verdict=found.verdict))
        right = trials[introspection.STAGE].groupby("concept")["ten_right"].mean()
        described = injection.described(trials[injection.STAGE], study.injection_gain).beside
        measures = {"right_of_ten": stats.rate(right), **described}
        written = introspection.gates(trials[introspection.STAGE], study.smallest.patch)
        measures |= {gate.measure: gate.found for gate in written.values()}
        rows += [row(injection.STAGE, *measure) for measure in measures.items()]
    return table(rows, *_TEST, *["verdict"] * bool(tests), verdict="")


def _tests(study: Rusi) -> list[Paired]:
    return [_DESIGNS.get(name, Paired)(study, name, f) for name, f in study.chosen.items()]


def _passing(verdicts: Mapping[Key, Verdict]) -> list[Key]:
    return [key for key, found in verdicts.items() if key[1] == "R" and found.verdict == SUPPORTED]


def _measures(name: str, cell: Evidence, verdict: Verdict) -> Iterator[Row]:
    def one(measure: str, found: stats.Estimate, *test: float) -> Row:
        return row(name, measure, found) | dict(zip(_TEST, test, strict=False))

    if cell.contrasts and not cell.settled:
        yield one("effect", verdict.effect, nan, *verdict.p)
        yield from (one(c.name, c.estimate, c.smallest, *c.p) for c in cell.contrasts)
    yield from starmap(one, cell.beside.items())
    if cell.baseline:
        yield one("baseline", cell.baseline)
