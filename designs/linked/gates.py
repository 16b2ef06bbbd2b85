"""The gates of a link: the task is done without it, and it leaves the model able to answer."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence

from ..analysis.estimates import mean_of
from ..analysis.gates import Gate
from .answers import Arm, arm_name
from .conditions import BASELINE
from .limits import Limits
from .measures import outcome
from .questions import ASSIGNMENT


def run_gate(arm: Arm, gate: Gate) -> Gate:
    return gate.at(mean_of(arm.measures[gate.measure]))


def fall(name: str, arm: Arm, baseline: Arm, measure: str, limit: float) -> Gate:
    lost = baseline.measures[measure] - arm.measures[measure]
    return Gate(f"{measure}_drop", limit, name, "at most").at(mean_of(lost))


def complete(name: str, *arms: Arm) -> Gate:
    return Gate("missing readouts", 0, name, "at most").at(sum(arm.missing for arm in arms))


def within(limits: Limits, readout: str, name: str, arm: Arm, baseline: Arm) -> Iterator[Gate]:
    """The gates of one arm, which may be the baseline itself."""
    floor, drop = limits.options_mass, limits.options_mass_drop
    if readout == "completion":
        floor, drop = limits.completion_mass, limits.completion_mass_drop
    if arm is not baseline:
        if "mass" in arm.measures:
            yield run_gate(arm, Gate("mass", floor, name))
        for measure, limit in (("mass", drop), ("capability", limits.capability_drop)):
            if measure in arm.measures:
                yield fall(name, arm, baseline, measure, limit)
        return
    for asked in filter(arm.has, ASSIGNMENT):
        if (about := ASSIGNMENT[asked].about) != "partner":
            yield run_gate(arm, Gate(outcome(asked, about), limits.accuracy, name, question=asked))
            yield run_gate(arm, Gate(f"mass_{asked}", floor, name, question=asked))
    if arm.has(asked := "closed_report"):
        yield run_gate(arm, Gate(f"mass_{asked}", limits.options_mass, name, question=asked))


def of_channels(arms: Mapping[str, Arm], limits: Limits) -> list[Gate]:
    """The gates of one-way arms. Each is set against no link on the questions that it got."""
    unlinked = arms[BASELINE]
    found: list[Gate] = []
    for name, arm in arms.items():
        asked = unlinked.rows[unlinked.rows["question"].isin(arm.logprobs)]
        baseline = arm if name == BASELINE else Arm(asked, unlinked.facts.index, unlinked.readers)
        found += within(limits, "completion", name, arm, baseline)
        found += [complete(name, arm)] * bool(arm.missing)
    return found


def faults(
    gates: Iterable[Gate], condition: str, questions: Sequence[str] = (), receiver: str = "A"
) -> list[Gate]:
    """The failed gates that bear on a measure of these questions in one arm."""
    arm, baseline = (arm_name(name, receiver) for name in (condition, BASELINE))
    return [
        gate
        for gate in gates
        if not gate.passed
        and gate.condition == (baseline if gate.question else arm)
        and gate.question in ("", *questions)
    ]
