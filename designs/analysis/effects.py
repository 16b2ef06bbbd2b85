"""What a comparison came to on the episodes: its estimate, and the tests of its size."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from math import nan
from operator import itemgetter
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from bridgelens import stats

from .estimates import mean_of
from .measures import Measure

_RESAMPLES = 10_000


@dataclass(frozen=True, eq=False)
class Effect:
    """A measure less its control.

    Attributes:
        name: Its name among the estimates.
        values: `[episode]`, or `[episode, column]` with a `statistic` of the columns' means.
        smallest: The smallest effect that counts.
        statistic: From the columns' means to the effect.
        premise: Whether the effects beside it can be read, either way, only if this one holds.
        shown: The estimate, where it is not a plain bootstrap of the values.
        control: The rate in the control, if the measure is a rate.
    """

    name: str
    values: Any
    smallest: float = 0.0
    statistic: Callable[[Any], Any] = itemgetter(0)
    premise: bool = False
    shown: stats.Estimate | None = None
    control: float = nan

    @cached_property
    def _table(self) -> np.ndarray:
        return np.column_stack([np.asarray(self.values, dtype=float)])

    @cached_property
    def estimate(self) -> stats.Estimate:
        return self.shown or stats.bootstrap(self._table, self.statistic)

    @cached_property
    def p(self) -> tuple[float, float]:
        """One-sided bootstrap p-values, for lying above the smallest effect and for lying below.

        Resampling cannot show what a few units leave out, so neither falls under the p of a sign
        test in which all of them agree. An undefined resample counts against both.
        """
        import scipy.stats

        kept = self._table[np.isfinite(self._table).all(axis=1)]
        if len(kept) < 2:
            return 1.0, 1.0
        with warnings.catch_warnings(action="ignore"):
            draws = scipy.stats.bootstrap(
                (np.arange(len(kept)),),
                lambda units, axis: self.statistic(kept.T[:, units].mean(axis=-1)),
                n_resamples=_RESAMPLES,
                batch=max(1, 2_000_000 // kept.size),
                method="percentile",
                rng=np.random.default_rng(0),
            ).bootstrap_distribution
        above, below = (
            max(1 - int(agree.sum()) / (_RESAMPLES + 1), 0.5 ** len(kept))
            for agree in (draws > self.smallest, draws < self.smallest)
        )
        return above, below


def paired(measure: Measure, first: ArrayLike, second: ArrayLike, level: float = 0.95) -> Effect:
    """The difference between two conditions on the same episodes, with its t-test."""
    found = stats.paired(first, second, level=level)
    control = mean_of(second) if measure.unit == "rate" else nan
    return Effect(measure.name, np.subtract(first, second), shown=found, control=control)
