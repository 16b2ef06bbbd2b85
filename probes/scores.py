"""Accuracy or R², their controls and selectivity, and the effects of erasing, with intervals."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any

import numpy as np
import pandas as pd
import scipy.stats
from jaxtyping import Float, Int

from bridgelens import stats
from bridgelens.stats.estimation import FEWEST

from .inputs import DataError, as_array, as_codes

MEASURES = ("accuracy", "control_accuracy", "selectivity")
R2_MEASURES = ("r2", "control_r2", "selectivity")
ERASED = ("concept", "random", "concept - random")


def estimates(correct: Any, control_correct: Any, groups: Any = None) -> pd.DataFrame:
    """The three measures with 95% intervals, from which test examples a probe got right.

    The intervals are over whole groups, which `n` counts. With several control tasks they also
    allow for the luck of drawing those tasks, which is the larger part when a few types are very
    common.

    Args:
        correct: Whether the probe was right about each test example, `[example]`.
        control_correct: The same for its control tasks, `[control task, example]`.
        groups: Each test example's group. By default each is its own.

    Example:
        >>> list(probes.estimates([True] * 9 + [False], [[True, False] * 5]).index)
        ['accuracy', 'control_accuracy', 'selectivity']
    """
    real, controls = np.asarray(as_array(correct)), np.atleast_2d(as_array(control_correct))
    shaped = real.ndim == 1 and controls.shape[1:] == real.shape and controls.size
    if not (shaped and np.isin(real, (0, 1)).all() and np.isin(controls, (0, 1)).all()):
        raise DataError(
            "Give true or false for each example: [example] for the real task, and "
            "[control task, example] for the controls."
        )
    groups = as_codes(groups, "groups", len(real))
    control = controls.mean(axis=0)
    margin = margin_of(controls.mean(axis=1))
    found = [
        widen(grouped_rate(real, groups), 0, 0, 1),
        widen(grouped_rate(control, groups), margin, 0, 1),
        widen(grouped_mean(real - control, groups), margin, -1, 1),
    ]
    return table_of(found, MEASURES)


def r2(true: Float[np.ndarray, " example"], predicted: Float[np.ndarray, " example"]) -> float:
    """The share of these labels' variance that is explained, or NaN if they have none."""
    return float(1 - np.mean((true - predicted) ** 2) / true.var()) if np.ptp(true) else np.nan


def r2_lead(real: Any, control: Any) -> Any:
    """A control below 0 has only overfitted, and must not add to the lead."""
    return real - np.maximum(control, 0)


def r2_estimates(
    true: Any, predicted: Any, control_true: Any, control_predicted: Any, groups: Any
) -> pd.DataFrame:
    """What `estimates` gives, for regression."""
    true, predicted = np.vstack([true, control_true]), np.vstack([predicted, control_predicted])
    groups = as_codes(groups, "groups", true.shape[1])
    centred = true - true.mean(axis=1, keepdims=True)

    parts = [*centred, *centred**2, *(true - predicted) ** 2]
    sums = np.column_stack([np.bincount(groups), *(np.bincount(groups, part) for part in parts)])

    def estimate(of: Callable[[Any, Any], Any]) -> stats.Estimate:
        """Of a function of the real and the mean control R², each of which follows from sums."""

        def statistic(means: np.ndarray) -> np.ndarray:
            mean, square, error = np.split(means[1:] / means[0], 3)
            found = 1 - error / (square - mean**2)
            return of(found[0], found[1:].mean(axis=0))

        return _of_groups(stats.bootstrap(sums, statistic))

    controls = np.array(list(map(r2, true[1:], predicted[1:])))
    found = [
        widen(estimate(lambda real, _: real), 0, most=1),
        widen(estimate(lambda _, control: control), margin_of(controls), most=1),
        widen(estimate(r2_lead), margin_of(controls.clip(min=0)), most=1),
    ]
    return table_of(found, R2_MEASURES)


def against_random(effects: Mapping[str, Any], groups: Any) -> pd.DataFrame:
    """Each effect `[eraser, example]` of the first eraser, of the others, and the difference."""
    tables = {}
    for name, values in effects.items():
        values = np.array(values, dtype=float)
        if not (known := ~np.isnan(values[0])).any():
            continue
        own, others = values[0, known], values[1:, known]
        codes = as_codes(np.asarray(groups)[known], "groups", len(own))
        margin, least = margin_of(others.mean(axis=1)), -np.inf if name == "loss" else 0
        found = [
            widen(grouped_mean(own, codes), 0, least),
            widen(grouped_mean(others.mean(axis=0), codes), margin, least),
            widen(grouped_mean(own - others.mean(axis=0), codes), margin),
        ]
        tables[name] = table_of(found, ERASED)
    return pd.concat(tables, names=["measure", "condition"]).swaplevel()


def table_of(found: Sequence[stats.Estimate], names: Sequence[str]) -> pd.DataFrame:
    table = pd.DataFrame(map(asdict, found), index=pd.Index(names, name="measure"))
    return table[["estimate", "low", "high", "n", "note"]]


def margin_of(draws: Float[np.ndarray, " draw"]) -> float:
    """Half the t interval of a mean over random controls."""
    if len(draws) < 2:
        return 0.0
    return scipy.stats.t.ppf(0.975, len(draws) - 1) * scipy.stats.sem(draws)


def _of_groups(found: stats.Estimate) -> stats.Estimate:
    return replace(found, note=found.note.replace("episodes", "test groups"))


def grouped_mean(
    values: Float[np.ndarray, " example"], groups: Int[np.ndarray, " example"]
) -> stats.Estimate:
    groups = np.unique(groups, return_inverse=True)[1]
    sums = np.column_stack([np.bincount(groups, values), np.bincount(groups)])
    return _of_groups(stats.bootstrap(sums, lambda means: means[0] / means[1]))


def grouped_rate(
    values: Float[np.ndarray, " example"], groups: Int[np.ndarray, " example"]
) -> stats.Estimate:
    """A share of examples, with an interval that also holds near 0 and 1. `n` counts groups."""
    count = len(np.unique(groups))
    if count == len(values):
        return stats.rate(values)
    if count < FEWEST:
        return grouped_mean(values, groups)
    return no_surer_than_perfect(replace(stats.rate(values, clusters=groups), n=count), count)


def no_surer_than_perfect(found: stats.Estimate, units: int) -> stats.Estimate:
    """A score that is nearly perfect cannot rule out more than a perfect one would."""
    bound = stats.rate(np.ones(units)).low
    low, high = np.minimum(found.low, bound), np.maximum(found.high, 1 - bound)
    return replace(found, low=float(low), high=float(high))


def widen(
    found: stats.Estimate, margin: float, least: float = -np.inf, most: float = np.inf
) -> stats.Estimate:
    """Independent errors add in quadrature. A missing interval stays missing."""
    low = found.estimate - np.hypot(found.estimate - found.low, margin)
    high = found.estimate + np.hypot(found.high - found.estimate, margin)
    return replace(found, low=float(np.maximum(low, least)), high=float(np.minimum(high, most)))
