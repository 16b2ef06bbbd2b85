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
from bridgelens.designs.analysis.sequential import BORDERLINE, SUPPORTED, UNDERMINED
from bridgelens.designs.patching.scores import over_baseline
from bridgelens.designs.rusi.cells import Step
from bridgelens.designs.rusi.contrasts import ENOUGH, rate_gate
from bridgelens.designs.rusi.verdicts import GATE_LEVEL, Judge

Shape = Callable[[np.random.Generator, tuple[int, ...]], np.ndarray]

CASES = 72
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
    """

    name: str
    r: float
    u: float
    s: tuple[float, float]
    spread: float

    def is_wrong(self, condition: str, verdict: str) -> bool:
        effect = {"R": self.r, "U": self.u, "S": min(self.s)}[condition]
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
)


def verdicts(truth: Truth, shape: Shape, rng: np.random.Generator) -> dict[str, str]:
    """Those of R, U and S in one simulated run."""
    smallest, judge = _STUDY.smallest, Judge(_STUDY, _ROWS, {})
    right = rng.binomial(2, [0.55 + truth.r * smallest.probe, 0.55], (CASES, 2)) / 2
    chance = rng.binomial(2, 0.5, (CASES, 2)) / 2
    baselines = [np.column_stack([right[:, 0], one]) for one in (right[:, 1], *chance.T)]
    read = [Effect("over_words", both, smallest.probe, over_baseline) for both in baselines]

    def patched(control: str, *leads: float) -> Step:
        gap = rng.gamma(4, 1 / 4, CASES)
        spread = truth.spread * smallest.gap
        own = max(leads) * smallest.gap * gap + spread * shape(rng, (CASES,))
        noise = 0.3 * spread * rng.standard_normal((len(leads), CASES))
        tables = [
            np.column_stack([own, (max(leads) - lead) * smallest.gap * gap + more, gap])
            for lead, more in zip(leads, noise, strict=True)
        ]

        def contrasts(rows: pd.DataFrame) -> list[Effect]:
            name, floor = f"subspace_over_{control}", 0 if control == "sham" else -np.inf
            return [share_of_gap(name, x[: len(rows)], smallest.gap, floor=floor) for x in tables]

        return Step("cases", NotImplemented, contrasts=contrasts, count=len(leads))

    judge.cells[_FEATURE, "R"] = [Step("probe", NotImplemented, contrasts=lambda _: read, count=3)]
    judge.cells[_FEATURE, "U"] = [patched("random", truth.u)]
    judge.cells[_FEATURE, "S"] = [patched("sham", *truth.s)]
    return {condition: judge.result((_FEATURE, condition)).verdict for condition in "RUS"}


def errors(truth: Truth, shape: Shape, samples: int, rng: np.random.Generator) -> dict[str, float]:
    """For each kind of verdict, how often any of a feature's three cells gets it wrongly."""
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

    def gate(ordered: np.ndarray, rows: pd.DataFrame, level: float) -> Gate:
        return rate_gate("ordered", stats.rate(ordered[: len(rows)], level=level))

    judge, gates = Judge(_STUDY, _ROWS, {}), []
    for ordered in rng.random((samples, CASES)) < ENOUGH:
        gates += judge.take([Step("cases", NotImplemented, partial(gate, ordered))], LEVEL).gates
    yield "passes", float(np.mean([one.passed for one in gates])), GATE_LEVEL
    yield "fails", float(np.mean([one.failed for one in gates])), GATE_LEVEL
