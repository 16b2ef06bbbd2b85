"""How far an estimate may lie from the truth, when episodes are skewed and share templates."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import inf, log, sqrt

import numpy as np
from numpy.typing import ArrayLike, NDArray

Floats = NDArray[np.float64]
Codes = NDArray[np.intp]

# A sample that misses a long tail has a mean, a spread and a skewness that are all too small. So a
# bound allows for this much skewness on its side, plus a multiple of the sample's own. Both numbers
# were set by the simulations in `experiments/simulations/calibration.py`.
_UNSEEN_SKEW, _SKEW_FACTOR = 0.7, 3.5


@dataclass(frozen=True)
class Part:
    """What the episodes themselves, or one kind of cluster, add to an estimate's error.

    Attributes:
        count: How many of them there are.
        variance: For clusters, what they vary beyond independent episodes.
        skews: The skewness that the lower bound allows for, then the upper.
    """

    count: float
    variance: float
    skews: tuple[float, float]


@dataclass(frozen=True)
class Spread:
    """The variance and shape of an estimate's error.

    Attributes:
        own: Its part if all episodes were independent.
        kinds: That of each kind of cluster. One with a single member is held fixed.
        least_skew: The episodes' skewness that both bounds allow for, whatever the sample shows.
    """

    own: Part
    kinds: Sequence[Part] = ()
    least_skew: float = 0.0

    @cached_property
    def error(self) -> float:
        return sqrt(sum(part.variance for part in self._varied))

    @cached_property
    def units(self) -> float:
        """How many independent units there are at the least."""
        return min(part.count for part in self._varied)

    @cached_property
    def df(self) -> float:
        """The degrees of freedom."""
        return self.units - 1.0

    @cached_property
    def skews(self) -> tuple[float, float]:
        down, up = (
            sum(part.variance * part.skews[side] for part in self._varied) / (self.error**2 or inf)
            for side in (0, 1)
        )
        least = self.least_skew / sqrt(self.own.count)
        return max(down, least), max(up, least)

    @property
    def _varied(self) -> list[Part]:
        return [self.own, *(kind for kind in self.kinds if kind.count > 1)]

    def margins(self, tail: float) -> tuple[float, float]:
        """The way down to a lower bound and up to an upper one, each wrong `tail` of the time.

        Each is Student's quantile with the first term of its Cornish-Fisher expansion.
        """
        from scipy.special import stdtrit

        t = -float(stdtrit(self.df, tail))
        down, up = (self.error * (t + skew * (2 * t * t + 1) / 6) for skew in self.skews)
        return down, up

    def student_margins(self, tail: float) -> tuple[float, float]:
        """The same with no allowance for skew."""
        from scipy.special import stdtrit

        margin = -self.error * float(stdtrit(self.df, tail))
        return margin, margin

    def student_p(self, estimate: float) -> float:
        """The two-sided p of Student's t-test against 0."""
        from scipy.special import stdtr

        return 2 * float(stdtr(self.df, -abs(estimate) / self.error))

    def p(self, lead: float) -> tuple[float, float]:
        """For the truth lying above a bound that the estimate exceeds by `lead`, then below it.

        These invert `margins`. A spread cannot show what a few units leave out, so neither falls
        under the p of a sign test in which all units agree.
        """
        from scipy.special import stdtr

        def one(ahead: float, skew: float) -> float:
            t = ahead / self.error - skew / 6 if self.error else inf if ahead > 0 else -inf
            if 0 < t < inf:
                t = 2 * t / (1 + sqrt(1 + 4 * skew * t / 3))
            return max(float(stdtr(self.df, -t)), 0.5**self.units)

        return one(lead, self.skews[0]), one(-lead, self.skews[1])


def influences(table: Floats, statistic: Callable[[Floats], ArrayLike]) -> Floats:
    """Each episode's influence on a statistic of the columns' means, by the jackknife."""
    n = len(table)
    with np.errstate(divide="ignore", invalid="ignore"):
        without = np.asarray(statistic((table.sum(axis=0) - table).T / (n - 1)), dtype=float)
        return (n - 1) * (without.mean() - without)


def spread(influence: Floats, clusters: Sequence[Codes] = ()) -> Spread:
    """The spread of an estimate from two or more episodes.

    Args:
        influence: The episodes' `influences`.
        clusters: For each thing that episodes share, such as a template, which one each has. What
            its clusters vary beyond independent episodes is added, as in Cameron, Gelbach and
            Miller's multiway variance, but is never negative.
    """
    n, parts = len(influence), list[Part]()
    for codes in (np.arange(n), *clusters):
        sizes, sums = np.bincount(codes), np.bincount(codes, influence)
        if (count := int(np.count_nonzero(sizes))) == 1:
            parts.append(Part(1, 0.0, (0.0, 0.0)))
            continue
        squares = sums**2
        variance = float((squares / (1 - sizes / n)).sum()) / n**2
        seen = _SKEW_FACTOR * float(squares @ sums) / (float(squares.sum()) ** 1.5 or inf)
        # Skewness that helps a bound is not counted on.
        down, up = (max(0.0, _UNSEEN_SKEW / sqrt(count) + own) for own in (-seen, seen))
        added = max(0.0, variance - parts[0].variance) if parts else variance
        parts.append(Part(count, added, (down, up)))
    return Spread(parts[0], parts[1:])


def episode_weight(error: Spread, n: int, tail: float) -> float:
    """What share of an independent episode a clustered one counts as, after Korn and Graubard."""
    from scipy.special import stdtrit

    independent = error.own.variance / error.error**2 if error.error > 1e-12 else 1.0
    return independent * float(stdtrit(n - 1, tail) / stdtrit(error.df, tail)) ** 2


def highest_rate(error: Spread, tail: float) -> float:
    """The highest rate that so few clusters can show.

    A sample that has no failing template looks independent. Were failures all in templates of their
    own, at this rate it would still turn up `2 * tail` of the time.
    """
    return float((2 * tail) ** (1 / error.units))


def clopper_pearson(hits: float, misses: float, tail: float) -> tuple[float, float]:
    from scipy.special import betaincinv

    low = float(betaincinv(hits, misses + 1, tail)) if hits else 0.0
    return low, float(betaincinv(hits + 1, misses, 1 - tail)) if misses else 1.0


def gaffke(shares: Floats, weight: float, tail: float) -> float:
    """A lower bound on the mean of shares: a quantile of their mean under Dirichlet weights.

    One more share of 0 stands for what was not seen. The quantile is Barndorff-Nielsen's
    saddlepoint approximation, so no chance draw can make a bound fall when a share rises.
    """
    from scipy.optimize import brentq
    from scipy.special import ndtri

    values, weights = np.append(shares, 0), np.append(np.full(len(shares), weight), 1)
    centre = float(weights @ values / weights.sum())

    def beyond(part: float) -> float:
        """How far above the quantile that part of the centre lies, in normal deviates."""
        gaps = values / (part * centre) - 1
        tilt = brentq(lambda s: weights @ (gaps / (1 - s * gaps)), 1e-12 - 1, 0)
        root = sqrt(2 * weights @ np.log1p(-tilt * gaps))
        curve = -tilt * sqrt(weights @ (gaps / (1 - tilt * gaps)) ** 2)
        return -root - log(curve / root) / root - ndtri(tail)

    if centre < 1e-12:
        return 0.0
    # At the centre itself the approximation is 0 / 0, so the search stops just short of it.
    error = sqrt(weights @ (values / centre - 1) ** 2 / (weights.sum() * (weights.sum() + 1)))
    least, most = 1e-9, 1 - min(error, 1) / 20
    if beyond(least) > 0:
        return 0.0
    return centre * (brentq(beyond, least, most, xtol=1e-9) if beyond(most) > 0 else most)
