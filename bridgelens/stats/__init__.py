"""Estimates over episodes: intervals, paired tests and Holm's correction.

Every function takes one value (or one row of values) per episode, the unit that was sampled, so
average repeated readouts within an episode first. Episodes with a missing or non-finite value are
left out and counted. What cannot be estimated is NaN, and `note` says why.

There are three methods for an interval. The default, "adjusted", is Student's interval widened to
allow for skew, or an exact interval for a rate. "student" is the plain Student's interval, and
"percentile" is the percentile bootstrap, the only method that draws random samples.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from math import nan
from operator import itemgetter

import numpy as np
from numpy.typing import ArrayLike

from ..errors import BridgelensError
from .estimation import FEWEST, PERCENTILE, Estimate, Method, add_note, estimate_with_spread
from .intervals import Floats, clopper_pearson, episode_weight, gaffke, highest_rate

__all__ = ["Estimate", "bootstrap", "holm", "kappa", "mean", "paired", "rate"]


def bootstrap(
    values: ArrayLike,
    statistic: Callable[[Floats], ArrayLike],
    *,
    level: float = 0.95,
    method: Method = "adjusted",
    resamples: int | None = None,
    seed: int | None = None,
    clusters: ArrayLike | None = None,
) -> Estimate:
    """A function of means, such as a ratio, with its interval.

    The standard error comes from the jackknife. For a bootstrap, give `method="percentile"`.

    Args:
        values: A table `[episode, column]`.
        statistic: Maps the columns' means, `[column, ...]`, to `[...]`. For the ratio of two
            means it is `lambda means: means[0] / means[1]`.
        level: The share that the interval covers, between 0 and 1.
        method: "adjusted", "student" or "percentile".
        resamples: The number of bootstrap samples, 10,000 by default. For "percentile" only.
        seed: Seeds those samples, 0 by default. For "percentile" only.
        clusters: What episodes share, such as templates or words: a label for each episode, or a
            table `[episode, kind]`. The interval then covers drawing those anew too.

    Example:
        >>> table = [[1, 2], [2, 3], [3, 7], [2, 4]]
        >>> stats.bootstrap(table, lambda means: means[0] / means[1]).estimate
        0.5
    """
    return estimate_with_spread(values, statistic, level, method, resamples, seed, clusters)[0]


def mean(
    values: ArrayLike,
    *,
    level: float = 0.95,
    method: Method = "adjusted",
    resamples: int | None = None,
    seed: int | None = None,
    clusters: ArrayLike | None = None,
) -> Estimate:
    """The mean over episodes, by default with Student's interval widened to allow for skew.

    Args:
        values: One number for each episode.
        level: The share that the interval covers, between 0 and 1.
        method: "adjusted", "student" or "percentile".
        resamples: The number of bootstrap samples, 10,000 by default. For "percentile" only.
        seed: Seeds those samples, 0 by default. For "percentile" only.
        clusters: What episodes share, such as templates or words: a label for each episode, or a
            table `[episode, kind]`. The interval then covers drawing those anew too.

    Example:
        >>> found = stats.mean([1, 2, 3, 4, 5], method="student")
        >>> print(f"{found.estimate} [{found.low:.2f}, {found.high:.2f}]")
        3.0 [1.04, 4.96]
    """
    column = _per_episode(values)[:, None]
    return estimate_with_spread(column, itemgetter(0), level, method, resamples, seed, clusters)[0]


def rate(
    values: ArrayLike,
    *,
    level: float = 0.95,
    method: Method = "adjusted",
    resamples: int | None = None,
    seed: int | None = None,
    clusters: ArrayLike | None = None,
) -> Estimate:
    """The mean of shares between 0 and 1.

    If each is 0 or 1, the default interval is Clopper and Pearson's exact one. Otherwise it is
    Gaffke's, which extends that to any shares. Where another method has no interval, as when every
    answer is right, the default one is given, and `note` says "exact interval".

    Args:
        values: One share for each episode, such as 1 for a right answer and 0 for a wrong
            one.
        level: The share that the interval covers, between 0 and 1.
        method: "adjusted", "student" or "percentile".
        resamples: The number of bootstrap samples, 10,000 by default. For "percentile" only.
        seed: Seeds those samples, 0 by default. For "percentile" only.
        clusters: What episodes share, such as templates or words: a label for each episode, or a
            table `[episode, kind]`. The interval then covers drawing those anew too.

    Example:
        >>> found = stats.rate([1] * 9 + [0])
        >>> print(f"{found.estimate} [{found.low:.2f}, {found.high:.2f}]")
        0.9 [0.55, 1.00]
    """
    shares = _per_episode(values)
    kept = shares[np.isfinite(shares)]
    if ((kept < 0) | (kept > 1)).any():
        raise BridgelensError("A rate takes shares between 0 and 1. Use `mean` for other values.")
    column, is_exact = shares[:, None], method == "adjusted" and not PERCENTILE.get()
    result, error = estimate_with_spread(
        column, itemgetter(0), level, method, resamples, seed, clusters
    )
    if result.n == 0 or (not is_exact and np.isfinite(result.low)):
        return result
    if method == "percentile":
        return add_note(rate(shares, level=level, clusters=clusters), "exact interval")
    tail = (1 - level) / 2
    weight = episode_weight(error, result.n, tail) if error and clusters is not None else 1.0
    result = replace(result, note=result.note.partition("no interval")[0].removesuffix("; "))
    if PERCENTILE.get() or np.isin(kept, (0, 1)).all():
        low, high = clopper_pearson(weight * kept.sum(), weight * (1 - kept).sum(), tail)
    else:
        low, high = gaffke(kept, weight, tail), 1 - gaffke(1 - kept, weight, tail)
    if error and clusters is not None:
        most = highest_rate(error, tail)
        low, high = min(low, most), max(high, 1 - most)
    result = replace(result, low=low, high=high)
    return result if is_exact else add_note(result, "exact interval")


def paired(
    first: ArrayLike,
    second: ArrayLike,
    *,
    level: float = 0.95,
    method: Method = "adjusted",
    resamples: int | None = None,
    seed: int | None = None,
    clusters: ArrayLike | None = None,
) -> Estimate:
    """The mean of `first - second` on the same episodes, with the p that its interval implies.

    With `method="student"` this is the paired t-test. By default, no p is below the exact sign
    test's for episodes that all agree.

    Args:
        first: One number for each episode.
        second: The numbers to subtract, for the same episodes in the same order.
        level: The share that the interval covers, between 0 and 1.
        method: "adjusted", "student" or "percentile".
        resamples: The number of bootstrap samples, 10,000 by default. For "percentile" only.
        seed: Seeds those samples, 0 by default. For "percentile" only.
        clusters: What episodes share, such as templates or words: a label for each episode, or a
            table `[episode, kind]`. The interval then covers drawing those anew too.

    Example:
        >>> round(stats.paired([3, 4, 6, 5, 7], [1, 3, 3, 4, 4], method="student").p, 3)
        0.011
    """
    first, second = _per_episode(first), _per_episode(second)
    if len(first) != len(second):
        raise BridgelensError(
            f"A paired test needs the same episodes twice, not {len(first)} and {len(second)}."
        )
    with np.errstate(invalid="ignore"):
        gaps = (first - second)[:, None]
    options = level, method, resamples, seed, clusters
    result, error = estimate_with_spread(gaps, itemgetter(0), *options, test=True)
    if result.n >= FEWEST and np.isnan(result.low):
        units = error.units if error else result.n
        return replace(result, p=2.0 ** (1 - units) if abs(result.estimate) > 1e-12 else 1.0)
    return result


def holm(p: ArrayLike) -> Floats:
    """Holm's adjusted p for one family of tests. A NaN stays NaN, and still counts as a test.

    Args:
        p: The family's uncorrected p-values, as a flat list.

    Example:
        >>> stats.holm([0.01, 0.04, 0.03]).tolist()
        [0.03, 0.06, 0.06]
    """
    raw = np.asarray(p, dtype=float)
    if raw.ndim != 1 or ((raw < 0) | (raw > 1)).any():
        raise BridgelensError("Holm's correction takes a flat list of p-values between 0 and 1.")
    order = np.argsort(raw)  # NaNs sort last.
    adjusted = np.empty_like(raw)
    adjusted[order] = np.maximum.accumulate(raw[order] * np.arange(len(raw), 0, -1))
    return np.minimum(adjusted, 1.0)


def kappa(
    first: ArrayLike,
    second: ArrayLike,
    *,
    level: float = 0.95,
    method: Method = "adjusted",
    resamples: int | None = None,
    seed: int | None = None,
) -> Estimate:
    """Cohen's kappa for two codings of yes (1) or no (0).

    Args:
        first: A coding `[episode]`, or `[episode, text]` where an episode has several texts,
            with NaN for a text that was not coded.
        second: Another coding of the same texts, in the same shape.
        level: The share that the interval covers, between 0 and 1.
        method: "adjusted", "student" or "percentile".
        resamples: The number of bootstrap samples, 10,000 by default. For "percentile" only.
        seed: Seeds those samples, 0 by default. For "percentile" only.

    Example:
        >>> round(stats.kappa([1, 1, 0, 0, 1, 0], [1, 1, 0, 0, 0, 0]).estimate, 2)
        0.67
    """
    one, other = np.asarray(first, dtype=float), np.asarray(second, dtype=float)
    if one.shape != other.shape or one.ndim not in (1, 2):
        raise BridgelensError(
            f"Kappa needs two codings of the same texts, not shapes {one.shape} and {other.shape}."
        )
    coded = ~np.isnan(one + other)
    if not np.isin([one[coded], other[coded]], (0, 1)).all():
        raise BridgelensError("Kappa takes codings of 0 or 1.")
    counts = np.stack([coded, coded & (one == other), coded & (one == 1), coded & (other == 1)], -1)
    counts = counts.sum(axis=1) if one.ndim == 2 else counts

    def statistic(means: Floats) -> Floats:
        agreed, yes, also = means[1:] / means[0]
        chance = yes * also + (1 - yes) * (1 - also)
        return (agreed - chance) / (1 - chance)

    table = np.where(counts[:, :1] > 0, counts, nan)
    found = bootstrap(table, statistic, level=level, method=method, resamples=resamples, seed=seed)
    return found.clipped(-1, 1)


def _per_episode(values: ArrayLike) -> Floats:
    array = np.asarray(values, dtype=float)
    if array.ndim != 1:
        raise BridgelensError(f"Give one value per episode, not values of shape {array.shape}.")
    return array
