"""The fixed order of tests. One procedure gives the verdicts, and says which stage must go on."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING

from pandas import DataFrame

from ..analysis.gates import Gate
from ..analysis.pooling import Frames
from ..analysis.sequential import alpha_at, looks
from ..analysis.verdicts import (
    OPEN,
    SUPPORTED,
    UNDERMINED,
    UNTESTABLE,
    Decision,
    Judged,
    decide,
    judge_look,
    weakest,
)
from .cells import BY_DEFINITION, CellPlan, Plan, Step
from .materials import SELF, UNSUPPORTED
from .measures import gate_reason, gate_title, test_reason

if TYPE_CHECKING:
    from .config import RusiConfig

DEFINED = "by definition"
INTEGRATION = ("integration", "I")
GATE_LEVEL = 0.025
"""How often a gate may pass wrongly, or fail wrongly, over all of its looks."""

Key = tuple[str, str]
"""A feature and a condition."""


@dataclass(frozen=True)
class CellResult(Decision):
    """A cell's verdict, with all that it rests on.

    Attributes:
        contrasts: Every contrast that was tested, at the look where its test stopped.
        gates: Every gate that was measured.
        read: Each step that was taken, with the rows that it used.
    """

    contrasts: list[Judged] = field(default_factory=list)
    gates: list[Gate] = field(default_factory=list)
    read: list[tuple[Step, DataFrame]] = field(default_factory=list)

    def conclude(self, gates: Sequence[Gate] = ()) -> CellResult:
        """The cell with the verdict of its contrasts, unless one of `gates` bars that."""
        return replace(self, **vars(decide(gates, self.contrasts, test_reason, gate_reason)))


class Judge:
    """Takes each cell's steps as far as the rows go.

    Attributes:
        cells: The steps of each cell of R, U and S.
        integration: For each feature, the steps that carry the analog "I"'s direction to it.
        wanted: The stages that the cells judged so far need more rows of.
    """

    def __init__(self, study: RusiConfig, trials: Frames, plan: Plan | None = None) -> None:
        plan = plan or CellPlan(study)
        self.study, self.level, self.wanted = study, study.alpha / len(study.chosen), set[str]()
        self.cells, self.integration = plan.cells, plan.integration
        self._trials, self._results = trials, dict[Key, CellResult]()

    @property
    def _is_pooled(self) -> bool:
        return any("pooled_seed" in rows for rows in self._trials.values())

    @cached_property
    def results(self) -> dict[Key, CellResult]:
        return {key: self.result(key) for key in (*self.cells, INTEGRATION)}

    def result(self, key: Key) -> CellResult:
        if key not in self._results:
            self._results[key] = self._integration() if key == INTEGRATION else self._cell(*key)
        return self._results[key]

    def _cell(self, feature: str, condition: str) -> CellResult:
        if isinstance(steps := self.cells[feature, condition], str):
            return CellResult(DEFINED if steps == BY_DEFINITION else UNTESTABLE, steps)
        if condition == "R":
            return self.take(steps, self.level)
        if (barred := self._why_barred(feature)) and self.study.gates:
            return CellResult(UNTESTABLE, barred)
        # R's level passes on only if R is supported. U and S are then both tested, and share it.
        found = self.take(steps, self.level / 2)
        return _add_remark(found, barred and f"tested without gates, though {barred}")

    def _why_barred(self, feature: str) -> str:
        if isinstance(self.cells[feature, "R"], str):
            return ""
        verdict = self.result((feature, "R")).verdict
        return "" if verdict == SUPPORTED else f"it needs {feature} R, which is {verdict}"

    def _integration(self) -> CellResult:
        if not self.integration:
            return CellResult(
                UNTESTABLE, f"it needs {SELF} and another feature with self/other pairs"
            )
        if self.study.gates and (barred := self._why_barred(SELF)):
            return CellResult(UNTESTABLE, barred)
        whole = CellResult(UNTESTABLE, "no other feature passes both R and its self/other gate")
        counted, passed, doubtful = list[str](), list[str](), list[str]()
        for name, one, counts in self._test_features():
            whole.gates.extend(one.gates)
            whole.read.extend(one.read)
            # A feature that passes the test does no harm, whether or not it must count.
            if one.contrasts and (counts or one.verdict == SUPPORTED):
                whole.contrasts.extend(one.contrasts)
                (counted if counts else passed).append(name)
            elif one.verdict != UNTESTABLE:
                doubtful.append(name)
        whole = whole.conclude() if counted else whole
        if whole.verdict == UNDERMINED:
            return whole
        if whole.verdict != OPEN and (doubtful or (passed and not counted)):
            reason = f"it is open whether {', '.join(doubtful) or 'any feature'} must count"
            return replace(whole, verdict=OPEN, deciding=None, reason=reason)
        left = ", ".join(name for name in self.integration if name not in counted + passed)
        return _add_remark(
            whole, f"left out for their R or gate: {left}" if left and counted else ""
        )

    def _test_features(self) -> Iterator[tuple[str, CellResult, bool]]:
        """Yields I's test in each feature that may count, and whether it is known to count.

        It stops at the first feature that counts and undermines the cell.
        """
        read = {name: self.result((name, "R")).verdict for name in self.integration}
        passing = [name for name in read if read[name] == SUPPORTED or not self.study.gates]
        for name, steps in self.integration.items():
            if name in passing or read[name] == OPEN:
                found, is_decided = self._test_feature(steps, max(1, len(passing)), name)
                yield name, found, (counts := is_decided and name in passing)
                if counts and found.verdict == UNDERMINED:
                    return

    def _test_feature(
        self, steps: Sequence[Step], parts: int, name: str
    ) -> tuple[CellResult, bool]:
        """I's test in one feature, and whether its gate was decided. If not, the test goes on."""
        found = self.take(steps, self.level, parts, f"{name} ")
        if found.contrasts or not (found.gates and found.gates[-1].unclear):
            return found, True
        rest = self.take(steps[1:], self.level, parts, f"{name} ")
        return replace(rest, gates=found.gates, read=found.read + rest.read), False

    def take(
        self, steps: Sequence[Step], level: float, parts: int = 1, prefix: str = ""
    ) -> CellResult:
        """Goes through the steps until one bars the cell or undermines it.

        Args:
            steps: Those of a cell, or of one of its parts.
            level: How often its verdict may be wrong in one direction.
            parts: How many parts the cell has, any of which could undermine it.
            prefix: What goes before the names of the contrasts.
        """
        n_tests, found, remark = parts * sum(step.count for step in steps), CellResult(OPEN, ""), ""
        for step in steps:
            if (rows := self._trials.get(step.name)) is None or rows.empty:
                self.wanted.add(step.name)
                why = ", since each seed stopped before it" if self._is_pooled else ""
                return replace(found, reason=f"the stage {step.name} has no cases{why}")
            if UNSUPPORTED in rows:
                why = f"it needs a Mask edge, but {rows[UNSUPPORTED].iloc[0].partition('. ')[0]}"
                return replace(found, verdict=UNTESTABLE, reason=why)
            if step.contrasts:
                rows, tested = self._test(step, rows, level, n_tests, prefix)
                found.contrasts.extend(tested)
            elif step.gate:
                rows, gate = self._gate(step, rows)
                found.gates.append(gate)
            found.read.append((step, rows))
            if found.contrasts and weakest(found.contrasts).verdict == UNDERMINED:
                break
            if step.gate and not gate.passed:
                if self.study.gates:
                    return found.conclude([gate])
                remark = f"tested without gates, though {gate_reason(gate)}"
        return _add_remark(found.conclude(), remark)

    def _test(
        self, step: Step, rows: DataFrame, level: float, n_tests: int, prefix: str
    ) -> tuple[DataFrame, list[Judged]]:
        assert step.contrasts
        for some, size, sizes in self._looks(step, rows):
            named = (replace(one, name=prefix + one.name) for one in step.contrasts(some))
            tested = [judge_look(one, level * alpha_at(size, sizes), n_tests) for one in named]
            if weakest(tested).verdict != OPEN:
                break
        return some, tested

    def _gate(self, step: Step, rows: DataFrame) -> tuple[DataFrame, Gate]:
        """Its interval is exact at any size, so every look gets the same share of the level."""
        assert step.gate
        for some, _, sizes in self._looks(step, rows):
            if not (gate := step.gate(some, 1 - 2 * GATE_LEVEL / len(sizes))).unclear:
                break
        return some, replace(gate, condition=step.name, title=gate_title(step.name, gate))

    def _looks(self, step: Step, rows: DataFrame) -> Iterator[tuple[DataFrame, int, list[int]]]:
        """The rows at each look that has been run, with its size and those of all the looks."""
        if "case" not in rows:  # A probe reads all of its cases at once.
            yield rows, 1, [1]
            return
        sizes = looks(int(rows["most_cases"].iloc[0]))
        for size in sizes:
            if rows["case"].max() + 1 < size:
                self.wanted.add(step.name)
                return
            yield rows[rows["case"] < size], size, sizes


def _add_remark(found: CellResult, remark: str) -> CellResult:
    return replace(found, reason=f"{found.reason}; {remark}") if remark else found
