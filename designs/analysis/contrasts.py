"""The comparisons that a study fixes before it runs."""

from __future__ import annotations

from typing import Literal

from pydantic import model_validator

from ..settings import Amount, Settings


class Contrast(Settings):
    """A measure in one condition less the same in another, on the same episodes.

    Attributes:
        first: The condition of interest.
        second: Its control.
        measure: The name of the measure.
        test: What kind of comparison it is, which ends its name among the estimates.
        family: Holm's correction runs within a family.
        predicted: The sign that is expected: "+", "-" or "none".
        threshold: The smallest effect that counts, in the measure's own scale: 0.05 for 5 points.
        evidence: "confirmatory" or "secondary", which hold only if the run matches a freeze, or
            "exploratory" or "post hoc".

    Example:
        >>> designs.Contrast(first="noisy", second="plain", measure="right", predicted="-").key
        ('noisy - plain', 'right_difference')
    """

    first: str
    second: str
    measure: str
    test: Literal["difference"] = "difference"
    family: str = "primary"
    predicted: Literal["+", "-", "none"] = "none"
    threshold: Amount = 0.0
    evidence: Literal["confirmatory", "secondary", "exploratory", "post hoc"] = "confirmatory"

    @property
    def key(self) -> tuple[str, str]:
        """Its condition and measure among the estimates."""
        return f"{self.first} - {self.second}", f"{self.measure}_{self.test}"

    @model_validator(mode="after")
    def _two_conditions(self) -> Contrast:
        if self.first == self.second:
            raise ValueError(f"a contrast needs two conditions, but both are {self.first!r}")
        return self
