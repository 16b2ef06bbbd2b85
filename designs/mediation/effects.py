"""Effects item by item, and the mediated share."""

from __future__ import annotations

from dataclasses import replace
from math import nan
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from bridgelens import stats

if TYPE_CHECKING:
    from pandas import DataFrame

_ROUNDING = 1e-5  # A total effect below this is float32's noise, however steady it is.


def item_effects(rows: DataFrame) -> DataFrame:
    """A row for each item, with its effects averaged over the cues and samples in `rows`.

    The columns `moved...` are the changes that the activation variant divides by TE.
    """
    effects = rows[["item"]].copy()
    for variant in ("", "_withheld", "_other"):
        effects[f"TE{variant}"] = rows[f"p11{variant}"] - rows[f"p00{variant}"]
        effects[f"NIE{variant}"] = rows[f"p01{variant}"] - rows[f"p00{variant}"]
    effects["direct_effect"] = rows["p11"] - rows["p01"]
    if "patched" in rows:  # Only an item's first sample has these.
        effects["moved_reference"] = rows["p10"] - rows["p00"]
        for name in rows.filter(regex="^patched"):
            effects[name.replace("patched", "moved")] = rows[name] - rows["p00"]
    effects["correct"] = (
        (rows["choice"] == rows["answer"]).astype(float).where(rows["answer"] != "")
    )
    effects["cue_right"] = rows["favoured"] == rows["answer"]
    return effects.groupby("item").mean().astype({"cue_right": bool})


def share(part: ArrayLike, total: ArrayLike) -> stats.Estimate:
    """The ratio of two effects' means over items. It is undefined if the total may be 0."""
    whole = stats.mean(total)
    if why := doubt(whole):
        return stats.Estimate(nan, n=whole.n, note=f"undefined: {why}")
    return stats.bootstrap(np.column_stack([part, total]), lambda means: means[0] / means[1])


def share_difference(effects: DataFrame) -> stats.Estimate:
    """MS less MS_other, on the same resampled items."""
    values = effects[["NIE", "TE", "NIE_other", "TE_other"]]
    found = stats.bootstrap(values, lambda means: means[0] / means[1] - means[2] / means[3])
    if any(doubt(stats.mean(effects[total])) for total in ("TE", "TE_other")):
        return replace(found, estimate=nan, low=nan, high=nan, note="undefined: so is one share")
    return found


def doubt(total: stats.Estimate) -> str:
    """Why a total effect cannot be told from 0, or nothing if it can."""
    if total.low <= 0 <= total.high or abs(total.estimate) < _ROUNDING:
        return "the total effect's interval includes 0"
    if np.isnan(total.low) and "do not vary" not in total.note:
        return "too few items for an interval of the total effect"
    return ""
