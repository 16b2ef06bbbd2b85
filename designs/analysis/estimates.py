"""From one value per episode to rows of estimates, and back by condition and measure."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import asdict
from math import isfinite, isnan, nan
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy.special import logit

from bridgelens import stats
from bridgelens.stats import Estimate
from bridgelens.stats.estimation import FEWEST

from ..study import COLUMNS
from .measures import Measure

Row = dict[str, Any]

DESCRIPTIVE_RESAMPLES = 4_000
"""For the many estimates of a study that decide nothing."""
ROUNDING = 1e-5  # An effect below this is float32's noise, however steady it is.
TIE = 1e-4  # Log-odds that differ by less differ by rounding.


def estimate(measure: Measure, values: ArrayLike, **how: Any) -> Estimate:
    """The mean over episodes, with the interval that suits its unit. `how` goes to `stats`."""
    found = (stats.rate if measure.unit == "rate" else stats.mean)(values, **how)
    return found.clipped(0, 1) if measure.unit == "probability" else found


def log_odds(probabilities: Any, sure: float = 1e-12) -> Any:
    """Those of a column or table of probabilities. None counts as nearer to 0 or 1 than `sure`."""
    return logit(probabilities.clip(sure, 1 - sure))


def mean_of(values: ArrayLike) -> float:
    """The mean of the episodes that have a value."""
    return float(pd.Series(values).mean())


def bounds(mean: Estimate) -> tuple[float, float]:
    """A mean's interval. Episodes that all agree have none, yet leave no doubt."""
    agree = isnan(mean.low) and isfinite(mean.estimate) and mean.n >= FEWEST
    return (mean.estimate, mean.estimate) if agree else (mean.low, mean.high)


def excludes(mean: Estimate, value: float = 0.0) -> bool:
    """Whether a mean can be told from a value."""
    low, high = bounds(mean)
    return (low > value or high < value) and abs(mean.estimate - value) >= ROUNDING


def share(part: ArrayLike, total: ArrayLike, clusters: Any = None) -> Estimate:
    """The ratio of two effects' means. It is undefined if the total may be 0."""
    whole = stats.mean(total, clusters=clusters)
    if excludes(whole):
        both = np.column_stack([part, total])
        return stats.bootstrap(both, lambda means: means[0] / means[1], clusters=clusters)
    why = "the total effect's interval includes 0"
    if isnan(bounds(whole)[0]) and not abs(whole.estimate) < ROUNDING:
        why = "too few items for an interval of the total effect"
    return Estimate(nan, n=whole.n, note=f"undefined: {why}")


def row(condition: str, measure: str, found: Estimate, *notes: str, **more: Any) -> Row:
    note = "; ".join(filter(None, [*notes, found.note]))
    return {"condition": condition, "measure": measure, **asdict(found), "note": note, **more}


def table(rows: Iterable[Row], *further: str, **defaults: Any) -> pd.DataFrame:
    """Rows under the usual columns and then `further`, with `defaults` where they give none."""
    return pd.DataFrame([defaults | one for one in rows]).reindex(columns=[*COLUMNS, *further])


class Estimates:
    """A table of estimates, looked up by condition and measure. What it lacks is NaN."""

    def __init__(self, estimates: pd.DataFrame) -> None:
        self.table = estimates
        self._rows = {(one.condition, one.measure): one for one in estimates.itertuples()}

    def __getitem__(self, key: tuple[str, str]) -> Any:
        """The whole row of a condition and measure, which must be in the table."""
        return self._rows[key]

    def has(self, condition: str, *measures: str) -> bool:
        return all(pd.notna(self.get(condition, measure)) for measure in measures)

    def get(self, condition: str, measure: str, column: str = "estimate") -> float:
        return float(getattr(self._rows.get((condition, measure)), column, "nan"))

    def interval(self, condition: str, measure: str) -> list[float]:
        return [self.get(condition, measure, column) for column in ("estimate", "low", "high")]

    def point(self, condition: str, measure: str, **place: Any) -> Row:
        """An estimate as a figure takes it, with its place there."""
        columns = ("estimate", "low", "high", "paper")
        return {column: self.get(condition, measure, column) for column in columns} | place

    def among(self, conditions: Sequence[str], *measures: str) -> list[str]:
        return [condition for condition in conditions if self.has(condition, *measures)]
