"""Validity gates: a model that cannot do the task must not be read as showing no effect."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import KW_ONLY, dataclass, field, replace
from math import isnan, nan
from typing import Literal

import pandas as pd

from bridgelens import BridgelensError
from bridgelens.stats import Estimate

from .estimates import bounds, excludes

_ROUNDING = 1e-9  # So that a rate of exactly the threshold passes.
_TESTS: dict[str, Callable[[Estimate, float], bool]] = {
    "at least": lambda found, threshold: found.estimate - threshold >= -_ROUNDING,
    "at most": lambda found, threshold: threshold - found.estimate >= -_ROUNDING,
    "above": lambda found, threshold: found.estimate > threshold,
    "with an interval above": lambda found, threshold: bounds(found)[0] > threshold,
    "with an interval that excludes": excludes,
    "clearly at least": lambda found, threshold: bounds(found)[0] - threshold >= -_ROUNDING,
}
Test = Literal[
    "at least",
    "at most",
    "above",
    "with an interval above",
    "with an interval that excludes",
    "clearly at least",
]


@dataclass(frozen=True)
class Gate:
    """What a measure must reach before a result can be read. One that is not measured fails.

    Attributes:
        measure: The name of the measure.
        threshold: In the measure's own scale, so 0.9 for a rate of 90%.
        condition: Where it is measured. A declared gate that names a condition guards the whole
            run. One that names none is checked in every condition, and guards that one.
        test: "at least", "at most", "above", "with an interval above", "with an interval that
            excludes" or "clearly at least". Under the last, a measure whose interval spans the
            threshold is too close to call, and neither passes nor fails.
        found: What was measured. A run fills it in.
        question: In a study that asks several, the one whose answers it guards.
        title: Its name in the table of gates, if not one made of the above.

    Example:
        >>> gate = designs.Gate("right", 0.9, condition="plain")
        >>> gate.at(0.95).passed, gate.at(0.8).passed
        (True, False)
    """

    measure: str
    threshold: float
    condition: str = ""
    test: Test = "at least"
    _: KW_ONLY
    found: Estimate = field(default=Estimate(nan))
    question: str = ""
    title: str = ""

    def __post_init__(self) -> None:
        if self.test not in _TESTS:
            raise BridgelensError(
                f"The gate on {self.measure!r} has the test {self.test!r}. Choose from "
                f"{', '.join(map(repr, _TESTS))}."
            )

    def at(self, found: Estimate | float) -> Gate:
        """The gate once it is measured.

        Args:
            found: A value, or an estimate with its interval.
        """
        return replace(self, found=found if isinstance(found, Estimate) else Estimate(found))

    @property
    def value(self) -> float:
        return self.found.estimate

    @property
    def passed(self) -> bool:
        return bool(_TESTS[self.test](self.found, self.threshold))

    @property
    def unclear(self) -> bool:
        """Whether it is too close to call."""
        undecided = self.test == "clearly at least" and not (self.passed or isnan(self.value))
        return undecided and not bounds(self.found)[1] < self.threshold

    @property
    def failed(self) -> bool:
        return not (self.passed or self.unclear)

    @property
    def name(self) -> str:
        return self.title or f"{self.condition}: {self.measure}, {self.test}"


def failures(gates: Iterable[Gate]) -> list[str]:
    """An estimate's note that names the gates that failed, if any did."""
    named = dict.fromkeys(f"{g.measure} in {g.condition}" for g in gates if not g.passed)
    return [f"failed gate: {', '.join(named)}"] if named else []


def table(gates: Iterable[Gate]) -> pd.DataFrame:
    """`passed` is missing for a gate that is too close to call."""
    rows = [(g.name, g.value, g.threshold, None if g.unclear else g.passed) for g in gates]
    found = pd.DataFrame(rows, columns=["gate", "value", "threshold", "passed"])
    return found.astype({"passed": "boolean"}) if found["passed"].isna().any() else found
