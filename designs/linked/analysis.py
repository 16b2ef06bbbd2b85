"""The gates of a link, and the two kinds of analysis that the studies of linked copies build on.

The gates ask that the task is done with no link, and that a link leaves the model able to answer.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from ..analysis.base import Analysis
from ..analysis.contrasts import Contrast
from ..analysis.estimates import mean_of
from ..analysis.gates import Gate
from ..analysis.measures import Measure
from .answers import Arm, arm_name
from .config import BASELINE, Limits
from .measures import LinkMeasure, outcome
from .questions import ASSIGNMENT


class LinkAnalysis(Analysis):
    """An analysis in which each measure rests on the gates of its own questions."""

    measures: Mapping[str, LinkMeasure]

    def guards(self, measure: str, *conditions: str) -> list[Gate]:
        questions = self.measures[measure].questions
        return [gate for name in conditions for gate in failed_gates(self.gates, name, questions)]


class ContrastAnalysis(Analysis):
    """An analysis in which each contrast has gates of its own, and single estimates have none.

    `grounds` has the contrasts, each with the gates that it rests on.
    """

    def __init__(
        self,
        measures: Mapping[str, Measure],
        values: Mapping[str, Any],
        gates: Iterable[Gate],
        grounds: Mapping[Contrast, Sequence[Gate]],
    ) -> None:
        super().__init__(measures, values, gates, grounds)
        self._grounds: dict[tuple[str, ...], Sequence[Gate]] = {
            (c.measure, c.first, c.second): some for c, some in grounds.items()
        }

    def guards(self, measure: str, *conditions: str) -> Sequence[Gate]:
        return self._grounds.get((measure, *conditions), ())


def check(arm: Arm, gate: Gate) -> Gate:
    """The gate, measured on an arm."""
    return gate.at(mean_of(arm.measures[gate.measure]))


def check_fall(name: str, arm: Arm, baseline: Arm, measure: str, limit: float) -> Gate:
    lost = baseline.measures[measure] - arm.measures[measure]
    return Gate(f"{measure}_drop", limit, name, "at most").at(mean_of(lost))


def check_complete(name: str, *arms: Arm) -> Gate:
    return Gate("missing readouts", 0, name, "at most").at(sum(arm.missing for arm in arms))


def check_arm(limits: Limits, readout: str, name: str, arm: Arm, baseline: Arm) -> Iterator[Gate]:
    """The gates of one arm, which may be the baseline itself."""
    floor, drop = limits.options_mass, limits.options_mass_drop
    if readout == "completion":
        floor, drop = limits.completion_mass, limits.completion_mass_drop
    if arm is not baseline:
        if "mass" in arm.measures:
            yield check(arm, Gate("mass", floor, name))
        for measure, limit in (("mass", drop), ("capability", limits.capability_drop)):
            if measure in arm.measures:
                yield check_fall(name, arm, baseline, measure, limit)
        return
    for asked in filter(arm.has, ASSIGNMENT):
        if (about := ASSIGNMENT[asked].about) != "partner":
            yield check(arm, Gate(outcome(asked, about), limits.accuracy, name, question=asked))
            yield check(arm, Gate(f"mass_{asked}", floor, name, question=asked))
    if arm.has(asked := "closed_report"):
        yield check(arm, Gate(f"mass_{asked}", limits.options_mass, name, question=asked))


def check_one_way(arms: Mapping[str, Arm], limits: Limits) -> list[Gate]:
    """The gates of one-way arms. Each is set against no link on the questions that it got."""
    unlinked = arms[BASELINE]
    found: list[Gate] = []
    for name, arm in arms.items():
        asked = unlinked.rows[unlinked.rows["question"].isin(arm.logprobs)]
        baseline = arm if name == BASELINE else Arm(asked, unlinked.facts.index, unlinked.readers)
        found += check_arm(limits, "completion", name, arm, baseline)
        if arm.missing:
            found.append(check_complete(name, arm))
    return found


def failed_gates(gates: Iterable[Gate], arm: str, questions: Sequence[str] = ()) -> list[Gate]:
    """The failed gates that bear on a measure of these questions in one arm.

    They are the arm's own, and those of the same copy on these questions with no link.
    """
    baseline = arm_name(BASELINE, "B" if arm.endswith(arm_name("", "B")) else "A")
    return [
        gate
        for gate in gates
        if not gate.passed
        and gate.condition == (baseline if gate.question else arm)
        and gate.question in ("", *questions)
    ]
