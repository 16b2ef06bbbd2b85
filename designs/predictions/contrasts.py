"""Descriptive estimates, and families of paired contrasts with their verdicts."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import pandas as pd

from bridgelens import stats

from ..channels.trials import Row
from ..ownership.estimates import row
from ..ownership.measures import Measure
from ..ownership.scorecard import TOLERANCE
from ..study import COLUMNS
from .plan import Contrast

VOID = "not testable"
_COLUMNS = (*COLUMNS, "evidence", "family", "verdict", "p", "p_holm")
_ALPHA = 0.05


def described(condition: str, measures: Mapping[str, Measure]) -> list[Row]:
    return [
        row(condition, name, (stats.rate if m.is_rate else stats.mean)(m.values, resamples=4_000))
        for name, m in measures.items()
    ]


def judged(
    family: str,
    doubts: Mapping[Contrast, Sequence[str]],
    measures: Mapping[str, Mapping[str, Measure]],
) -> list[Row]:
    """One family under Holm's correction. A contrast with a doubt counts in it, but is void."""
    sides = {c: [measures[name][c.measure] for name in (c.first, c.second)] for c in doubts}
    found = [stats.paired(first.values, second.values) for first, second in sides.values()]
    adjusted = stats.holm([estimate.p for estimate in found])
    rows = []
    for contrast, estimate, p in zip(doubts, found, adjusted, strict=True):
        verdict = VOID if doubts[contrast] else _verdict(contrast, estimate, p, sides[contrast][1])
        more = {"evidence": "confirmatory", "family": family, "verdict": verdict, "p_holm": p}
        rows.append(row(*contrast.key, estimate, *doubts[contrast], **more))
    return rows


def table(rows: Iterable[Row]) -> pd.DataFrame:
    blank = {"evidence": "descriptive", "family": "", "verdict": ""}
    return pd.DataFrame([blank | one for one in rows]).reindex(columns=_COLUMNS)


def _verdict(contrast: Contrast, estimate: stats.Estimate, p: float, comparison: Measure) -> str:
    if np.isnan(p):
        return "undecided"
    if p >= _ALPHA:
        floored = comparison.is_rate and np.nanmean(comparison.values) <= TOLERANCE
        return "no room to fall" if floored and contrast.predicted == "-" else "no clear difference"
    if contrast.predicted == "none":
        return "higher" if estimate.estimate > 0 else "lower"
    agrees = (estimate.estimate > 0) == (contrast.predicted == "+")
    return "as predicted" if agrees else "against the prediction"
