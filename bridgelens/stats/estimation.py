"""A statistic of the columns' means with its interval, by each of the three methods."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from math import inf, nan
from typing import Any, Literal, get_args

import numpy as np
from numpy.typing import ArrayLike

from ..errors import BridgelensError
from .intervals import Codes, Floats, Spread, influences, spread

Method = Literal["adjusted", "student", "percentile"]

FEWEST = 4  # Fewer episodes say next to nothing of their spread.
_CELLS = 100_000  # Values resampled at a time, which bounds the memory used.
PERCENTILE = ContextVar("percentile", default=False)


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

    Example:
        >>> found = stats.mean([1.0, 2.0, 3.0, 4.0, float("nan")])
        >>> found.estimate, found.n, found.note
        (2.5, 4, '1 of 5 episodes missing')
    """

    estimate: float
    low: float = nan
    high: float = nan
    n: int = 0
    note: str = ""
    p: float = nan

    def clipped(self, least: float = -inf, most: float = inf) -> Estimate:
        """Returns this estimate with its interval cut to the values that are possible.

        Args:
            least: The lowest possible value.
            most: The highest.
        """
        # The estimate itself may lie outside them by rounding.
        least, most = min(least, self.estimate), max(most, self.estimate)
        low, high = np.clip([self.low, self.high], least, most).tolist()
        return replace(self, low=low, high=high)


@contextmanager
def percentile_intervals() -> Iterator[None]:
    """Within this block, intervals are percentile bootstraps and a paired test is a plain t-test.

    These cover less than they state, and ignore `clusters`. They are for repeating analyses that
    used them.
    """
    token = PERCENTILE.set(True)
    try:
        yield
    finally:
        PERCENTILE.reset(token)


def resample_options(count: int) -> dict[str, Any]:
    """The keywords that ask for so many resamples, which only `percentile_intervals` takes."""
    return {"resamples": count} if PERCENTILE.get() else {}


def estimate_with_spread(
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
    if is_replication := PERCENTILE.get() and method == "adjusted":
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
            return add_note(replace(result, estimate=nan), "undefined on these episodes"), None
        if n < FEWEST:
            return add_note(result, f"no interval from fewer than {FEWEST} episodes"), None
        if method == "percentile":
            means = _resampled_means(kept, shared, resamples or 10_000, seed or 0)
            draws = np.asarray(statistic(means))
        else:
            draws = influences(kept, statistic)
    if not np.isfinite(draws).all():
        return add_note(result, "no interval: undefined on some resamples"), None
    if method == "percentile":
        low, high = np.quantile(draws, [tail, 1 - tail]).tolist()
    else:
        error = spread(draws, shared)
        down, up = error.student_margins(tail) if method == "student" else error.margins(tail)
        low, high = estimate - down, estimate + up
    if high - low <= 1e-12 * max(1.0, abs(estimate)):
        why = "one resample has no spread" if resamples == 1 else "the episodes do not vary"
        return add_note(result, f"no interval: {why}"), error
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


def add_note(result: Estimate, note: str) -> Estimate:
    return replace(result, note="; ".join(filter(None, [result.note, note])))
