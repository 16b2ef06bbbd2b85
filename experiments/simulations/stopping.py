"""R/U/S/I's own procedure of gates, looks and verdicts, run on cases whose truth is known."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd

from bridgelens import stats
from bridgelens.designs import Rusi
from bridgelens.designs.analysis.effects import Effect, share_of_gap
from bridgelens.designs.analysis.gates import Gate
from bridgelens.designs.analysis.verdicts import BORDERLINE, SUPPORTED, UNDERMINED
from bridgelens.designs.patching.scores import over_baseline
from bridgelens.designs.rusi.cells import Plan, Step
from bridgelens.designs.rusi.contrasts import ENOUGH, rate_gate
from bridgelens.designs.rusi.verdicts import GATE_LEVEL, INTEGRATION, Judge

Shape = Callable[[np.random.Generator, tuple[int, ...]], np.ndarray]

CASES = 72
_ORDERED = 0.95  # At this share of pairs in the right order, a gate is now and then in doubt.
_STUDY, _FEATURE = Rusi(), "analog-i"
LEVEL = _STUDY.alpha / len(_STUDY.chosen)
_ROWS = {
    "cases": pd.DataFrame({"case": range(CASES), "most_cases": CASES}),
    "probe": pd.DataFrame([0]),
}


@dataclass(frozen=True)
class Truth:
    """A feature's true effects, each in multiples of the smallest that counts.

    Attributes:
        name: What it stands for.
        r: The probe's lead over its best baseline.
        u: The patch's lead over random directions.
        s: Its leads over the sham and over the renamed version.
        spread: The standard deviation of a case's effect.
        i: If given, the I cell is simulated and not U and S. Each number is another feature's
            lead over the sham, and its leads over the two other controls are `u`.
    """

    name: str
    r: float
    u: float
    s: tuple[float, float]
    spread: float
    i: tuple[float, ...] = ()

    def is_wrong(self, condition: str, verdict: str) -> bool:
        effect = min({"R": [self.r], "U": [self.u], "S": self.s, "I": [self.u, *self.i]}[condition])
        wrong = {
            SUPPORTED: effect <= 1,
            UNDERMINED: effect >= 1,
            BORDERLINE: abs(effect - 1) >= 0.5,
        }
        return wrong.get(verdict, False)


TRUTHS = (
    Truth("R at its threshold", 1, 1, (1, 1), 1),
    Truth("U and S at the threshold, steady cases", 4, 1, (1, 2), 0.8),
    Truth("U and S at the threshold, noisy cases", 4, 1, (1, 1), 2),
    Truth("U and S at the edges of borderline", 4, 1.5, (0.5, 1.5), 0.8),
    Truth("I at the threshold in one feature, R often in doubt", 3, 4, (1, 1), 0.8, (4, 1)),
    Truth("I at the threshold in every feature and control", 4, 1, (1, 1), 0.8, (1, 1, 1)),
)


def verdicts(truth: Truth, shape: Shape, rng: np.random.Generator) -> dict[str, str]:
    """Those of R, U and S in one simulated run, or that of I."""
    plan = Plan({(_FEATURE, "R"): [_probe(truth.r, rng)]}, {})
    patch = partial(_patch, truth.spread, shape, rng)
    for number, lead in enumerate(truth.i):
        plan.cells[str(number), "R"] = [_probe(truth.r, rng)]
        gate = _gate(rng.random(CASES) < _ORDERED)
        plan.integration[str(number)] = [gate, patch(0, truth.u, lead, truth.u)]
    if truth.i:
        return {"I": Judge(_STUDY, _ROWS, plan).result(INTEGRATION).verdict}
    plan.cells[_FEATURE, "U"] = [patch(-np.inf, truth.u)]
    plan.cells[_FEATURE, "S"] = [patch(0, *truth.s)]
    judge = Judge(_STUDY, _ROWS, plan)
    return {condition: judge.result((_FEATURE, condition)).verdict for condition in "RUS"}


def _probe(lead: float, rng: np.random.Generator) -> Step:
    smallest = _STUDY.smallest.probe
    right = rng.binomial(2, [0.55 + lead * smallest, 0.55], (CASES, 2)) / 2
    chance = rng.binomial(2, 0.5, (CASES, 2)) / 2
    baselines = [np.column_stack([right[:, 0], one]) for one in (right[:, 1], *chance.T)]
    read = [Effect("over_words", both, smallest, over_baseline) for both in baselines]
    return Step("probe", NotImplemented, contrasts=lambda _: read, count=3)


def _patch(
    spread: float, shape: Shape, rng: np.random.Generator, floor: float, *leads: float
) -> Step:
    """A patch with a control for each of its `leads`. No control counts as less than `floor`."""
    smallest, gap = _STUDY.smallest.gap, rng.gamma(4, 1 / 4, CASES)
    own = smallest * (max(leads) * gap + spread * shape(rng, (CASES,)))
    noise = 0.3 * spread * rng.standard_normal((len(leads), CASES))
    tables = [
        np.column_stack([own, smallest * ((max(leads) - lead) * gap + more), gap])
        for lead, more in zip(leads, noise, strict=True)
    ]
    if floor == 0:  # The sham and the renamed version have gaps of their own.
        tables = [np.column_stack([x, (gap + rng.gamma(4, 1 / 4, CASES)) / 2]) for x in tables]

    def contrasts(rows: pd.DataFrame) -> list[Effect]:
        name = "subspace_over_sham"
        return [share_of_gap(name, x[: len(rows)], smallest, floor=floor) for x in tables]

    return Step("cases", NotImplemented, contrasts=contrasts, count=len(leads))


def _gate(ordered: np.ndarray) -> Step:
    def gate(rows: pd.DataFrame, level: float) -> Gate:
        return rate_gate("ordered", stats.rate(ordered[: len(rows)], level=level))

    return Step("cases", NotImplemented, gate)


def errors(truth: Truth, shape: Shape, samples: int, rng: np.random.Generator) -> dict[str, float]:
    """For each kind of verdict, how often any of the simulated cells gets it wrongly."""
    found = [verdicts(truth, shape, rng) for _ in range(samples)]
    return {
        kind: float(
            np.mean(
                [any(v == kind and truth.is_wrong(c, v) for c, v in one.items()) for one in found]
            )
        )
        for kind in (SUPPORTED, UNDERMINED, BORDERLINE)
    }


def gate_errors(samples: int, rng: np.random.Generator) -> Iterator[tuple[str, float, float]]:
    """How often a gate passes, and fails, where the true rate is just its threshold."""
    judge, gates = Judge(_STUDY, _ROWS, Plan({}, {})), []
    for ordered in rng.random((samples, CASES)) < ENOUGH:
        gates += judge.take([_gate(ordered)], LEVEL).gates
    yield "passes", float(np.mean([one.passed for one in gates])), GATE_LEVEL
    yield "fails", float(np.mean([one.failed for one in gates])), GATE_LEVEL
