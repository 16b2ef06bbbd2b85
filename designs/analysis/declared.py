"""The default analysis of a `MeasuredStudy`, which reads each measure from a column of the rows."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

import pandas as pd

from bridgelens import BridgelensError

from .base import Analysis
from .contrasts import Contrast
from .estimates import ROUNDING, estimate
from .gates import Gate
from .measures import Measure, by_name


class DeclaredAnalysis(Analysis):
    """A declared gate that names a condition guards the whole run. Any other guards each alone."""

    def __init__(
        self,
        trials: Mapping[str, pd.DataFrame],
        measures: Sequence[Measure],
        gates: Sequence[Gate],
        contrasts: Sequence[Contrast],
    ) -> None:
        values = _values(trials, measures)
        named = [name for c in contrasts for name in (c.first, c.second)]
        for name in (*named, *(gate.condition for gate in gates if gate.condition)):
            if name not in values:
                raise _fault(f"No row has the condition {name!r}. They have {', '.join(values)}")
        super().__init__(by_name(measures), values, contrasts=contrasts)
        self.is_global: list[bool] = []
        for gate in gates:
            for name in [gate.condition] if gate.condition else values:
                found = estimate(self.measures[gate.measure], values[name][gate.measure])
                self.gates.append(replace(gate, condition=name, found=found))
                self.is_global.append(bool(gate.condition))

    def guards(self, measure: str, *conditions: str) -> list[Gate]:
        gates = zip(self.gates, self.is_global, strict=True)
        return [gate for gate, is_global in gates if is_global or gate.condition in conditions]


def _values(
    trials: Mapping[str, pd.DataFrame], measures: Sequence[Measure]
) -> dict[str, pd.DataFrame]:
    """For each condition, a table with a row for each episode and a column for each measure."""
    stage, rows = list(trials.items())[-1]
    for name in ("episode", *by_name(measures)):
        if name not in rows:
            raise _fault(f"The rows of the stage {stage!r} have no column {name!r}. Add it")
    conditions = rows.get("condition", pd.Series("all", rows.index))
    if conditions.isna().any() or rows["episode"].isna().any():
        raise _fault("Some rows lack their episode or condition. Give every row both")
    numbers = pd.DataFrame({m.name: _numbers(m, rows[m.name]) for m in measures})
    return {
        str(name): some.groupby(rows["episode"]).mean().reindex(rows["episode"].unique())
        for name, some in numbers.groupby(conditions, sort=False)
    }


def _numbers(measure: Measure, column: pd.Series) -> pd.Series:
    try:
        numbers = column.astype(float)
    except (TypeError, ValueError):
        raise _fault(f"The measure {measure.name!r} must be a number or a bool in a row") from None
    if (
        measure.unit in ("rate", "probability")
        and not numbers.dropna().between(0, 1 + ROUNDING).all()
    ):
        raise _fault(f'{measure.name!r} is not between 0 and 1. Give it the unit "number"')
    return numbers


def _fault(problem: str) -> BridgelensError:
    return BridgelensError(f"{problem}. The trial rows are kept.")
