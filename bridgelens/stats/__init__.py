"""Estimates over episodes: intervals, paired tests and Holm's correction.

Every function takes one value (or one row of values) per episode, the unit that was sampled, so
average repeated readouts within an episode first. Episodes with a missing or non-finite value are
left out and counted. What cannot be estimated is NaN, and `note` says why.

There are three methods for an interval. The default, "adjusted", is Student's interval widened to
allow for skew, or an exact interval for a rate. "student" is the plain Student's interval, and
"percentile" is the percentile bootstrap, the only method that draws random samples.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from math import inf, nan
from operator import itemgetter
from typing import Any, Literal, get_args

import numpy as np
from numpy.typing import ArrayLike

from ..errors import BridgelensError
from .intervals import (
    Codes,
    Floats,
    Spread,
    ceiling,
    clopper_pearson,
    episode_weight,
    gaffke,
    influences,
    spread,
)

__all__ = ["Estimate", "bootstrap", "holm", "kappa", "mean", "paired", "rate"]

Method = Literal["adjusted", "student", "percentile"]

_FEWEST = 4  # Fewer episodes say next to nothing of their spread.
_CELLS = 100_000  # Values resampled at a time, which bounds the memory used.
_PERCENTILE = ContextVar("percentile", default=False)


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


@contextmanager
def _percentile() -> Iterator[None]:
    """Within this block, intervals are percentile bootstraps and a paired test is a plain t-test.

    These cover less than they state, and ignore `clusters`. They are for repeating analyses that
    used them.
    """
    token = _PERCENTILE.set(True)
    try:
        yield
    finally:
        _PERCENTILE.reset(token)


def _resamples(count: int) -> dict[str, Any]:
    """The keywords that ask for so many resamples within `_percentile`, and none outside it."""
    return {"resamples": count} if _PERCENTILE.get() else {}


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
    """
    return _estimate(values, statistic, level, method, resamples, seed, clusters)[0]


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
    """
    column = _per_episode(values)[:, None]
    return _estimate(column, itemgetter(0), level, method, resamples, seed, clusters)[0]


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
    """
    shares = _per_episode(values)
    kept = shares[np.isfinite(shares)]
    if ((kept < 0) | (kept > 1)).any():
        raise BridgelensError("A rate takes shares between 0 and 1. Use `mean` for other values.")
    column, is_exact = shares[:, None], method == "adjusted" and not _PERCENTILE.get()
    result, error = _estimate(column, itemgetter(0), level, method, resamples, seed, clusters)
    if result.n == 0 or (not is_exact and np.isfinite(result.low)):
        return result
    if method == "percentile":
        return _add_note(rate(shares, level=level, clusters=clusters), "exact interval")
    tail = (1 - level) / 2
    weight = episode_weight(error, result.n, tail) if error and clusters is not None else 1.0
    result = replace(result, note=result.note.partition("no interval")[0].removesuffix("; "))
    if _PERCENTILE.get() or np.isin(kept, (0, 1)).all():
        low, high = clopper_pearson(weight * kept.sum(), weight * (1 - kept).sum(), tail)
    else:
        low, high = gaffke(kept, weight, tail), 1 - gaffke(1 - kept, weight, tail)
    if error and clusters is not None:
        most = ceiling(error, tail)
        low, high = min(low, most), max(high, 1 - most)
    result = replace(result, low=low, high=high)
    return result if is_exact else _add_note(result, "exact interval")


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
    """
    first, second = _per_episode(first), _per_episode(second)
    if len(first) != len(second):
        raise BridgelensError(
            f"A paired test needs the same episodes twice, not {len(first)} and {len(second)}."
        )
    with np.errstate(invalid="ignore"):
        gaps = (first - second)[:, None]
    options = level, method, resamples, seed, clusters
    result, error = _estimate(gaps, itemgetter(0), *options, test=True)
    if result.n >= _FEWEST and np.isnan(result.low):
        units = error.units if error else result.n
        return replace(result, p=2.0 ** (1 - units) if abs(result.estimate) > 1e-12 else 1.0)
    return result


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
    return _within(found, -1, 1)


def _estimate(
    values: ArrayLike,
    statistic: Callable[[Floats], ArrayLike],
    level: float = 0.95,
    method: Method = "adjusted",
    resamples: int | None = None,
    seed: int | None = None,
    clusters: ArrayLike | None = None,
    test: bool = False,
) -> tuple[Estimate, Spread | None]:
    """A statistic of the columns' means, and any spread behind its interval.

    With `test`, the estimate has a two-sided p against 0.
    """
    if is_replication := _PERCENTILE.get() and method == "adjusted":
        method, clusters = "percentile", None
    _check_options(level, method, resamples, seed)
    table = np.asarray(values, dtype=float)
    if table.ndim != 2:
        raise BridgelensError(f"Give one row per episode, not values of shape {table.shape}.")
    valued = np.isfinite(table).all(axis=1)
    kept, shared = table[valued], _codes(clusters, valued)
    n, tail = len(kept), (1 - level) / 2
    if n == 0:
        return Estimate(nan, note="no episode has a value"), None
    missing = f"{len(table) - n} of {len(table)} episodes missing" if n < len(table) else ""
    with np.errstate(divide="ignore", invalid="ignore"):
        estimate = float(np.asarray(statistic(kept.mean(axis=0))))
        result, error = Estimate(estimate, n=n, note=missing), None
        if not np.isfinite(estimate):
            return _add_note(replace(result, estimate=nan), "undefined on these episodes"), None
        if n < _FEWEST:
            return _add_note(result, f"no interval from fewer than {_FEWEST} episodes"), None
        if method == "percentile":
            means = _resampled_means(kept, shared, resamples or 10_000, seed or 0)
            draws = np.asarray(statistic(means))
        else:
            draws = influences(kept, statistic)
    if not np.isfinite(draws).all():
        return _add_note(result, "no interval: undefined on some resamples"), None
    if method == "percentile":
        low, high = np.quantile(draws, [tail, 1 - tail]).tolist()
    else:
        error = spread(draws, shared)
        down, up = error.student_margins(tail) if method == "student" else error.margins(tail)
        low, high = estimate - down, estimate + up
    if high - low <= 1e-12 * max(1.0, abs(estimate)):
        why = "one resample has no spread" if resamples == 1 else "the episodes do not vary"
        return _add_note(result, f"no interval: {why}"), error
    if not test:
        return replace(result, low=low, high=high), error
    if is_replication:
        p = spread(influences(kept, statistic)).student_p(estimate)
    elif error:
        p = error.student_p(estimate) if method == "student" else 2 * min(error.p(estimate))
    else:  # Counting the sample itself keeps p above 0.
        p = 2 * (1 + int(min((draws <= 0).sum(), (draws >= 0).sum()))) / (1 + len(draws))
    return replace(result, low=low, high=high, p=min(1.0, p)), error


def _check_options(level: float, method: str, resamples: int | None, seed: int | None) -> None:
    if not 0 < level < 1:
        raise BridgelensError(f"level is {level}. Give a share between 0 and 1, such as 0.95.")
    if method not in get_args(Method):
        raise BridgelensError(f"method is {method!r}. Choose from {list(get_args(Method))}.")
    for name, value, least in [("resamples", resamples, 1), ("seed", seed, 0)]:
        if value is not None and method != "percentile":
            raise BridgelensError(
                f"The method {method!r} draws no random samples, so `{name}` would have no effect. "
                'Leave it out, or give method="percentile" for the percentile bootstrap.'
            )
        if value is not None and not (isinstance(value, int | np.integer) and value >= least):
            raise BridgelensError(f"{name} is {value!r}. Give a whole number, {least} or above.")


def _codes(clusters: ArrayLike | None, valued: np.ndarray) -> list[Codes]:
    """Each kind of cluster as numbers, for the episodes that have a value."""
    if clusters is None:
        return []
    labels = np.asarray(clusters)
    if labels.ndim not in (1, 2) or len(labels) != len(valued):
        raise BridgelensError(
            f"`clusters` has the shape {labels.shape}. Give a label, or a row of labels, for each "
            f"of the {len(valued)} episodes."
        )
    kinds = np.column_stack([labels.astype(str) if labels.dtype == object else labels])[valued]
    return [np.unique(kind, return_inverse=True)[1] for kind in kinds.T]


def _within(found: Estimate, least: float = -inf, most: float = inf) -> Estimate:
    """The estimate, with its interval cut to the values that are possible."""
    # The estimate itself may lie outside them by rounding.
    least, most = min(least, found.estimate), max(most, found.estimate)
    low, high = np.clip([found.low, found.high], least, most).tolist()
    return replace(found, low=low, high=high)


def _per_episode(values: ArrayLike) -> Floats:
    array = np.asarray(values, dtype=float)
    if array.ndim != 1:
        raise BridgelensError(f"Give one value per episode, not values of shape {array.shape}.")
    return array


def _resampled_means(table: Floats, clusters: list[Codes], resamples: int, seed: int) -> Floats:
    """The means of `[episode, column]` as `[column, resample]`. Clusters are drawn whole."""
    if varied := [codes for codes in clusters if codes.any()]:
        if varied[1:]:
            raise BridgelensError(
                f"The percentile bootstrap resamples one kind of cluster, not {len(varied)}. "
                "Give one label for each episode, or choose another method."
            )
        sums = [np.bincount(varied[0], column) for column in (*table.T, None)]
        means = _resampled_means(np.column_stack(sums), [], resamples, seed)
        return means[:-1] / means[-1]
    rng, n = np.random.default_rng(seed), len(table)
    step = max(1, _CELLS // table.size)
    draws = (rng.integers(n, size=(min(step, left), n)) for left in range(resamples, 0, -step))
    return np.concatenate([table.T[:, draw].mean(axis=-1) for draw in draws], axis=1)


def _add_note(result: Estimate, note: str) -> Estimate:
    return replace(result, note="; ".join(filter(None, [result.note, note])))
