"""A run's estimates and gates, as its report looks them up."""

from __future__ import annotations

from collections.abc import Sequence

import pandas as pd

from .conditions import BASELINE
from .gates import Gate

LEAST_GAIN = 0.3
"""The access gain, in nats, below which a route is dead: the paper's smallest effect."""


class Results:
    def __init__(
        self, estimates: pd.DataFrame, gates: list[Gate], gain: str = "access_gain"
    ) -> None:
        """`gain` is the measure that shows whether a route carries anything."""
        self.table, self.gates, self.gain = estimates, gates, gain
        self._rows = {(row.condition, row.measure): row for row in estimates.itertuples()}

    def has(self, condition: str, *measures: str) -> bool:
        return all(pd.notna(self.get(condition, measure)) for measure in measures)

    def get(self, condition: str, measure: str, column: str = "estimate") -> float:
        return float(getattr(self._rows.get((condition, measure)), column, "nan"))

    def interval(self, condition: str, measure: str) -> list[float]:
        return [self.get(condition, measure, column) for column in ("estimate", "low", "high")]

    def among(self, conditions: Sequence[str], *measures: str) -> list[str]:
        return [condition for condition in conditions if self.has(condition, *measures)]

    def unable(self, measures: Sequence[str] = ("own_rule", "robin_rule")) -> list[Gate]:
        """The gates on accuracy that failed with no link. The default ones void a whole run."""
        return [g for g in self.gates if g.arm == BASELINE and g.what in measures and not g.passed]

    def carries(self, condition: str) -> bool | None:
        """Whether a route raises access to the partner's content, or None if that is not known."""
        gain, low, _ = self.interval(condition, self.gain)
        if gain < LEAST_GAIN or low <= 0:
            return False
        return True if low > 0 else None
