"""What a comparison came to on the episodes: its estimate, and the tests of its size."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import takewhile
from math import inf, nan
from operator import itemgetter
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from bridgelens import stats
from bridgelens.bounds import Spread

from .estimates import mean_of
from .measures import Measure

POWER = 0.8


@dataclass(frozen=True)
class Fit:
    """What an effect owes to the luck of its probe's fit.

    Attributes:
        variance: Of the effect, between fits on resampled templates and words.
        count: How many fits that comes from.
    """

    variance: float = 0.0
    count: int = 0

    @classmethod
    def pooled(cls, variances: Sequence[float], count: int) -> Fit:
        """For the mean over seeds, each of which has a fit of its own."""
        return cls(sum(variances) / len(variances) ** 2 if variances else 0.0, count)


@dataclass(frozen=True, eq=False)
class Effect:
    """A measure less its control.

    Attributes:
        name: Its name among the estimates.
        values: `[episode]`, or `[episode, column]` with a `statistic` of the columns' means.
        smallest: The smallest effect that counts.
        statistic: From the columns' means to the effect.
        premise: Whether the effects beside it can be read, either way, only if this one holds.
        shown: The estimate, where it is not that of the values.
        control: The rate in the control, if the measure is a rate.
        clusters: The template and words of each episode, `[episode, kind]`.
        fit: What refitting its probe would change.
        within: The least and the most that it can be.
        available: How many clusters of each kind a larger run can draw on, or else those here.
        step: What one more right answer adds to an episode's value, if that counts answers.
        grows: Whether a larger `n` adds episodes.
    """

    name: str
    values: Any
    smallest: float = 0.0
    statistic: Callable[[Any], Any] = itemgetter(0)
    premise: bool = False
    shown: stats.Estimate | None = None
    control: float = nan
    clusters: Any = None
    fit: Fit = Fit()
    within: tuple[float, float] = (-inf, inf)
    available: Sequence[int] = ()
    step: float = 0.0
    grows: bool = True

    @cached_property
    def _table(self) -> np.ndarray:
        return np.column_stack([np.asarray(self.values, dtype=float)])

    @cached_property
    def _found(self) -> tuple[stats.Estimate, Spread | None]:
        fit = self.fit.variance, self.fit.count
        return stats._estimated(self._table, self.statistic, clusters=self.clusters, fit=fit)

    @cached_property
    def estimate(self) -> stats.Estimate:
        return self.shown or stats._within(self._found[0], *self.within)

    @cached_property
    def p(self) -> tuple[float, float]:
        """One-sided p-values, for lying above the smallest effect and for lying below."""
        found, spread = self._found
        return spread.p(found.estimate - self.smallest) if spread else (1.0, 1.0)

    @property
    def fewest_pairs(self) -> float:
        """How many pairs of episodes share a cluster, in the recurring kind where the fewest do."""
        found, spread = self._found
        shares = [kind.pairs for kind in spread.kinds if kind.pairs] if spread else []
        return min(shares, default=inf) * found.n**2 / 2

    def needed(self, alpha: float, most: int, errors: float = 0) -> float:
        """How many times its episodes give 80% power at twice the smallest effect.

        It is infinite if `most` times do not, as when templates, words or fits vary too much, and
        NaN if there is no spread to go by. `errors` are those of `Spread.grown`.
        """
        if self._found[1] is None:
            return nan
        # From the top, so that every larger size has the power too.
        sizes = np.geomspace(most, 1 / 16, 400).tolist()
        return min(
            takewhile(lambda times: self._powered(alpha, times, 1, errors), sizes), default=inf
        )

    def seeds(self, alpha: float, times: float, most: int, errors: float = 0) -> float:
        """How many pooled seeds give that power, if each has `times` its episodes."""
        counts = range(1, most + 1)
        return next((k for k in counts if self._powered(alpha, k * times, k, errors)), inf)

    def _powered(self, alpha: float, times: float, seeds: int, errors: float) -> bool:
        from scipy.special import stdtrit

        if (now := self._found[1]) is None:
            return False
        # Episodes that are nearly all right now would vary more at twice the smallest effect.
        own = replace(now.own, variance=max(now.own.variance, self.step**2 / 4 / now.own.count))
        times = times if self.grows else seeds
        then = replace(now, own=own, fit=now.fit / seeds).grown(times, self.available, errors)
        ahead = self.smallest - stdtrit(then.freedom, POWER) * then.error
        return then.p(ahead)[0] <= alpha


def clusters(rows: pd.DataFrame, groups: Any, key: str = "group") -> list[list[str]]:
    """The template and words of each of these groups."""
    return rows.drop_duplicates(key).set_index(key)["clusters"].loc[groups].tolist()


def drawn_on(labels: Iterable[Hashable]) -> int:
    """How many equally likely clusters would put as many pairs together as these labels do."""
    sizes = np.array(list(Counter(labels).values()))
    return round(sizes.sum() ** 2 / (sizes @ sizes))


def paired(measure: Measure, first: ArrayLike, second: ArrayLike, level: float = 0.95) -> Effect:
    """The difference between two conditions on the same episodes, with its test."""
    found = stats.paired(first, second, level=level)
    control = mean_of(second) if measure.unit == "rate" else nan
    return Effect(measure.name, np.subtract(first, second), shown=found, control=control)
