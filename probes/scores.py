"""Accuracy, control accuracy and selectivity, with intervals."""

from __future__ import annotations

from dataclasses import asdict, replace
from typing import Any

import numpy as np
import pandas as pd
import scipy.stats
from jaxtyping import Float, Int

from bridgelens import stats

from .inputs import DataError, as_array, as_codes

MEASURES = ("accuracy", "control_accuracy", "selectivity")


def estimates(correct: Any, control_correct: Any, groups: Any = None) -> pd.DataFrame:
    """The three measures with 95% intervals, from which test examples a probe got right.

    The intervals resample whole groups, which `n` counts. With several control tasks they also
    allow for the luck of drawing those tasks, which is the larger part when a few types are very
    common.

    Args:
        correct: Whether the probe was right about each test example, `[example]`.
        control_correct: The same for its control tasks, `[control task, example]`.
        groups: Each test example's group. By default each is its own.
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
    margin = 0.0
    if len(controls) > 1:
        margin = scipy.stats.t.ppf(0.975, len(controls) - 1) * scipy.stats.sem(controls.mean(1))
    found = [
        _rate(real, groups),
        _widened(_rate(control, groups), margin, floor=0),
        _widened(_mean(real - control, groups), margin, floor=-1),
    ]
    table = pd.DataFrame(map(asdict, found), index=pd.Index(MEASURES, name="measure"))
    return table[["estimate", "low", "high", "n", "note"]]


def _mean(
    values: Float[np.ndarray, " example"], groups: Int[np.ndarray, " example"]
) -> stats.Estimate:
    sums = np.column_stack([np.bincount(groups, values), np.bincount(groups)])
    found = stats.bootstrap(sums, lambda means: means[0] / means[1])
    return replace(found, note=found.note.replace("episodes", "test groups"))


def _rate(
    values: Float[np.ndarray, " example"], groups: Int[np.ndarray, " example"]
) -> stats.Estimate:
    """Where all groups score alike, as when a probe is always right, the interval is exact."""
    shares = np.bincount(groups, values) / np.bincount(groups)
    return stats.rate(shares) if np.ptp(shares) == 0 else _mean(values, groups)


def _widened(found: stats.Estimate, margin: float, floor: int) -> stats.Estimate:
    """Independent errors add in quadrature. A missing interval stays missing."""
    low = found.estimate - np.hypot(found.estimate - found.low, margin)
    high = found.estimate + np.hypot(found.high - found.estimate, margin)
    return replace(found, low=float(np.maximum(low, floor)), high=float(np.minimum(high, 1)))
