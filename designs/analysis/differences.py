"""Paired tests between two models that answered the same cases."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from math import isnan, nan

import pandas as pd

from bridgelens import stats

from .effects import Effect
from .estimates import ROUNDING, row, table

Effects = Mapping[tuple[str, str], Effect]
"""By condition and measure."""


def tested_differences(first: Effects, second: Effects, looks: int = 1) -> pd.DataFrame:
    """Each effect that both have, on their common cases, with a two-sided p.

    A test that may stop at one of several `looks` has its interval and p corrected for those too.
    """
    tail, rows = 0.025 / looks, []
    for key in (key for key in first if key in second):
        both = first[key], second[key]
        difference = both[0].minus(both[1])
        found = difference.bounded(tail, tail)
        if any(isnan(one.bounded(tail, tail).estimate) for one in both):
            found = stats.Estimate(nan, n=found.n, note="undefined on one of the models")
        elif not isnan(found.low):
            is_rounding = abs(found.estimate) < ROUNDING
            found = replace(found, p=1 if is_rounding else min(1, 2 * looks * min(difference.p)))
        rows.append(row(*key, found))
    return table(rows, "p")
