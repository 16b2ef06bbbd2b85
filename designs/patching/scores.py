"""Estimates and per-group values, from the rows of probe and patch stages."""

from __future__ import annotations

from typing import Literal

import numpy as np
import pandas as pd

from bridgelens import probes

from ..analysis.measures import PROBED, Measure
from .locating import marked
from .reading import Site

MEASURES = (
    *PROBED,
    Measure("held_out_accuracy", "accuracy on held-out episodes"),
    Measure("words_accuracy", "accuracy of a bag of words, held out"),
    Measure("over_words", "accuracy over a bag of words", "points"),
)
# Against the bag of words, the probe's three measures are these.
_HELD_OUT = {
    "accuracy": "held_out_accuracy",
    "control_accuracy": "words_accuracy",
    "selectivity": "over_words",
}


def probe_estimates(rows: pd.DataFrame) -> pd.DataFrame:
    """Each site's measures, with intervals over groups.

    The columns are `measure, estimate, low, high, n, note, place, layer, chosen, best`.
    """
    tables = []
    for row in marked(rows).itertuples():
        found = [probes.estimates(row.correct, row.control_correct, row.groups)]
        if len(row.held_groups):
            held = probes.estimates(row.held_correct, row.words_correct, row.held_groups)
            found.append(held.rename(index=_HELD_OUT))
        where = {name: getattr(row, name) for name in ("place", "layer", "chosen", "best")}
        tables.append(pd.concat(found).reset_index().assign(**where))
    return pd.concat(tables, ignore_index=True)


def probe_scores(rows: pd.DataFrame) -> pd.DataFrame:
    """The same measures at the best site, by group. A group has NaN for a split that it lacks."""
    best = marked(rows).query("best").iloc[0]

    def by_group(real: list, rival: list, groups: list) -> pd.DataFrame:
        table = pd.DataFrame({"accuracy": real, "control_accuracy": rival}, dtype=float)
        table["selectivity"] = table["accuracy"] - table["control_accuracy"]
        return table.groupby(np.array(groups, dtype=str)).mean()

    test = by_group(best["correct"], np.mean(best["control_correct"], axis=0), best["groups"])
    held = by_group(best["held_correct"], best["words_correct"], best["held_groups"])
    return test.join(held.rename(columns=_HELD_OUT), how="outer").rename_axis("group")


def patch_scores(
    rows: pd.DataFrame, value: Literal["shift", "tv", "separated"], site: Site | None = None
) -> pd.DataFrame:
    """Each group's mean of `value`, with a column for each patch, by default at the best site."""
    here = rows["best"] if site is None else (rows["place"] == site[0]) & (rows["layer"] == site[1])
    return rows[here].groupby(["group", "patch"])[value].mean().unstack().rename_axis(columns=None)
