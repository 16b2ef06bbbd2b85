"""Estimates over episodes: bootstrap intervals, paired tests and Holm's correction.

Every function takes one value (or one row of values) per episode, the unit that was sampled, so
average repeated readouts within an episode first. Episodes with a missing or non-finite value are
left out and counted. What cannot be estimated is NaN, and `note` says why.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from math import nan

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .errors import BridgelensError

__all__ = ["Estimate", "bootstrap", "holm", "kappa", "mean", "paired", "rate"]

Floats = NDArray[np.float64]

_FEWEST = 4  # With fewer episodes, the resampled means are little more than the data's range.
_CELLS = 100_000  # Values resampled at a time, which bounds the memory used.


@dataclass(frozen=True)
class Estimate:
    """A value with its interval, from `n` episodes.

    Attributes:
        estimate: The value, or NaN if it is undefined.
        low: The interval's lower end, or NaN if there is no interval.
        high: The interval's upper end, or NaN.
        n: How many episodes had a value.
        note: What is missing and why, or that the interval is an exact one.
        p: Two-sided, against no difference. Only `paired` sets it.
    """

    estimate: float
    low: float = nan
    high: float = nan
    n: int = 0
    note: str = ""
    p: float = nan


def bootstrap(
    values: ArrayLike,
    statistic: Callable[[Floats], ArrayLike],
    *,
    level: float = 0.95,
    resamples: int = 10_000,
    seed: int = 0,
) -> Estimate:
    """A function of means, such as a ratio, with its percentile interval over resampled episodes.

    Args:
        values: A table `[episode, column]`.
        statistic: Maps the columns' means, `[column, ...]`, to `[...]`. For the ratio of two
            means it is `lambda means: means[0] / means[1]`.
        level: The share that the interval covers, between 0 and 1.
        resamples: How many times the episodes are resampled.
        seed: Seeds the resampling.
    """
    if not 0 < level < 1 or resamples < 1:
        raise BridgelensError(
            f"An interval needs a level between 0 and 1 and at least one resample, "
            f"not {level} and {resamples}."
        )
    table = np.asarray(values, dtype=float)
    if table.ndim != 2:
        raise BridgelensError(f"Give one row per episode, not values of shape {table.shape}.")
    kept = table[np.isfinite(table).all(axis=1)]
    n = len(kept)
    if n == 0:
        return Estimate(nan, note="no episode has a value")
    missing = f"{len(table) - n} of {len(table)} episodes missing" if n < len(table) else ""
    with np.errstate(divide="ignore", invalid="ignore"):
        estimate = float(np.asarray(statistic(kept.mean(axis=0))))
        draws = np.asarray(statistic(_resampled_means(kept, resamples, seed)))
    result = Estimate(estimate, n=n, note=missing)
    if not np.isfinite(estimate):
        return _noted(replace(result, estimate=nan), "undefined on these episodes")
    if n < _FEWEST:
        return _noted(result, f"no interval from fewer than {_FEWEST} episodes")
    if not np.isfinite(draws).all():
        return _noted(result, "no interval: undefined on some resamples")
    low, high = np.quantile(draws, [(1 - level) / 2, (1 + level) / 2]).tolist()
    if high - low <= 1e-12 * max(1.0, abs(estimate)):
        return _noted(result, "no interval: the episodes do not vary")
    return replace(result, low=low, high=high)


def mean(
    values: ArrayLike, *, level: float = 0.95, resamples: int = 10_000, seed: int = 0
) -> Estimate:
    """The mean over episodes, with its percentile bootstrap interval.

    Args:
        values: One number for each episode.
        level: The share that the interval covers, between 0 and 1.
        resamples: How many times the episodes are resampled.
        seed: Seeds the resampling.
    """
    column = _per_episode(values)[:, None]
    return bootstrap(column, lambda means: means[0], level=level, resamples=resamples, seed=seed)


def rate(
    values: ArrayLike, *, level: float = 0.95, resamples: int = 10_000, seed: int = 0
) -> Estimate:
    """The mean of shares between 0 and 1.

    Where the bootstrap has no interval to give, as at a rate of 0 or 1, the interval is Clopper
    and Pearson's exact one, with each episode as a single trial.

    Args:
        values: One share for each episode, such as 1 for a right answer and 0 for a wrong
            one.
        level: The share that the interval covers, between 0 and 1.
        resamples: How many times the episodes are resampled.
        seed: Seeds the resampling.
    """
    from scipy.special import betaincinv

    shares = _per_episode(values)
    kept = shares[np.isfinite(shares)]
    if ((kept < 0) | (kept > 1)).any():
        raise BridgelensError("A rate takes shares between 0 and 1. Use `mean` for other values.")
    result = mean(shares, level=level, resamples=resamples, seed=seed)
    if result.n == 0 or np.isfinite(result.low):
        return result
    hits, misses, tail = kept.sum(), (1 - kept).sum(), (1 - level) / 2
    low = float(betaincinv(hits, misses + 1, tail)) if hits else 0.0
    high = float(betaincinv(hits + 1, misses, 1 - tail)) if misses else 1.0
    note = result.note.rpartition("; ")[0]  # Drop the reason for having no interval.
    return _noted(replace(result, low=low, high=high, note=note), "exact interval")


def paired(
    first: ArrayLike,
    second: ArrayLike,
    *,
    level: float = 0.95,
    resamples: int = 10_000,
    seed: int = 0,
) -> Estimate:
    """The mean of `first - second` on the same episodes, with the p of a paired t-test.

    Where every episode differs by the same amount t is undefined, and p is the exact sign test's.

    Args:
        first: One number for each episode.
        second: The numbers to subtract, for the same episodes in the same order.
        level: The share that the interval covers, between 0 and 1.
        resamples: How many times the episodes are resampled.
        seed: Seeds the resampling.
    """
    from scipy.special import stdtr

    first, second = _per_episode(first), _per_episode(second)
    if len(first) != len(second):
        raise BridgelensError(
            f"A paired test needs the same episodes twice, not {len(first)} and {len(second)}."
        )
    with np.errstate(invalid="ignore"):
        differences = first - second
    result = mean(differences, level=level, resamples=resamples, seed=seed)
    if result.n < _FEWEST:
        return result
    if np.isnan(result.low):
        return replace(result, p=2.0 ** (1 - result.n) if abs(result.estimate) > 1e-12 else 1.0)
    error = differences[np.isfinite(differences)].std(ddof=1) / np.sqrt(result.n)
    return replace(result, p=float(2 * stdtr(result.n - 1, -abs(result.estimate) / error)))


def holm(p: ArrayLike) -> Floats:
    """Holm's adjusted p for one family of tests. A NaN stays NaN, and still counts as a test.

    Args:
        p: The family's uncorrected p-values, as a flat list.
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
    resamples: int = 10_000,
    seed: int = 0,
) -> Estimate:
    """Cohen's kappa for two codings of yes (1) or no (0).

    Args:
        first: A coding `[episode]`, or `[episode, text]` where an episode has several texts,
            with NaN for a text that was not coded.
        second: Another coding of the same texts, in the same shape.
        level: The share that the interval covers, between 0 and 1.
        resamples: How many times the episodes are resampled.
        seed: Seeds the resampling.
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
    return bootstrap(table, statistic, level=level, resamples=resamples, seed=seed)


def _per_episode(values: ArrayLike) -> Floats:
    array = np.asarray(values, dtype=float)
    if array.ndim != 1:
        raise BridgelensError(f"Give one value per episode, not values of shape {array.shape}.")
    return array


def _resampled_means(table: Floats, resamples: int, seed: int) -> Floats:
    """The means of `[episode, column]` under resampling, as `[column, resample]`."""
    rng, n = np.random.default_rng(seed), len(table)
    step = max(1, _CELLS // table.size)
    draws = (rng.integers(n, size=(min(step, left), n)) for left in range(resamples, 0, -step))
    return np.concatenate([table.T[:, draw].mean(axis=-1) for draw in draws], axis=1)


def _noted(result: Estimate, note: str) -> Estimate:
    return replace(result, note="; ".join(filter(None, [result.note, note])))
