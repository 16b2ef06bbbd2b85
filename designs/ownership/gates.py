"""Validity gates: a model that cannot do the task must not be read as showing no effect."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from .conditions import BASELINE
from .measures import Arm, label, outcome
from .questions import ASSIGNMENT

if TYPE_CHECKING:
    from .study import Limits, Ownership

_ROUNDING = 1e-9  # So that a rate of exactly the threshold passes.


@dataclass(frozen=True)
class Gate:
    arm: str
    question: str
    """Empty for a gate on the whole arm."""
    what: str
    value: float
    threshold: float
    at_most: bool = False

    @property
    def passed(self) -> bool:
        room = self.threshold - self.value if self.at_most else self.value - self.threshold
        return bool(room >= -_ROUNDING)

    @property
    def name(self) -> str:
        return f"{self.arm}: {self.what}, at {'most' if self.at_most else 'least'}"


def check(study: Ownership, arms: Mapping[str, Arm]) -> list[Gate]:
    return within(study.limits, study.readout, arms)


def within(limits: Limits, readout: str, arms: Mapping[str, Arm]) -> list[Gate]:
    """Each question must be answered with no link, and each route must leave the model able."""
    floor, drop = limits.options_mass, limits.options_mass_drop
    if readout == "completion":
        floor, drop = limits.completion_mass, limits.completion_mass_drop

    def of(name: str, arm: Arm) -> Iterator[Gate]:
        baseline = label(BASELINE, arm.rows["receiver"].iloc[0])
        if name == baseline:
            for question in filter(arm.has, ASSIGNMENT):
                if (about := ASSIGNMENT[question].about) != "partner":
                    right, mass = outcome(question, about), f"mass_{question}"
                    yield Gate(name, question, right, _mean(arm, right), limits.accuracy)
                    yield Gate(name, question, mass, _mean(arm, mass), floor)
            if arm.has("closed_report"):
                mass = "mass_closed_report"
                yield Gate(name, "closed_report", mass, _mean(arm, mass), limits.options_mass)
            return
        if "mass" in arm.measures:
            yield Gate(name, "", "mass", _mean(arm, "mass"), floor)
        for measure, limit in (("mass", drop), ("capability", limits.capability_drop)):
            if measure in arm.measures:
                lost = arms[baseline].measures[measure].values - arm.measures[measure].values
                yield Gate(name, "", f"{measure}_drop", _finite_mean(lost), limit, at_most=True)

    gates = [gate for name, arm in arms.items() for gate in of(name, arm)]
    missing = sum(missing_readouts(arm) for arm in arms.values())
    return [*gates, Gate("all conditions", "", "missing readouts", missing, 0, at_most=True)]


def failed(gates: list[Gate], arm: str, questions: tuple[str, ...]) -> list[Gate]:
    """The failed gates that bear on a measure of these questions in this arm."""
    baseline = BASELINE + arm[len(arm.partition(" ")[0]) :]
    return [
        gate
        for gate in gates
        if not gate.passed
        and (
            gate.arm == baseline and gate.question in questions
            if gate.question
            else gate.arm == arm
        )
    ]


def missing_readouts(arm: Arm) -> int:
    return sum(int(np.isnan(logprobs[..., 0]).sum()) for logprobs in arm.logprobs.values())


def failures(gates: Iterable[Gate]) -> list[str]:
    """A note that names the gates that failed, if any did."""
    named = dict.fromkeys(f"{gate.what} in {gate.arm}" for gate in gates if not gate.passed)
    return [f"failed gate: {', '.join(named)}"] if named else []


def table(gates: list[Gate]) -> pd.DataFrame:
    rows = [(gate.name, gate.value, gate.threshold, gate.passed) for gate in gates]
    return pd.DataFrame(rows, columns=["gate", "value", "threshold", "passed"])


def _mean(arm: Arm, measure: str) -> float:
    return _finite_mean(arm.measures[measure].values)


def _finite_mean(values: np.ndarray) -> float:
    return float(pd.Series(values).mean())
