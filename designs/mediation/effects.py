"""Effects item by item, and the difference between two mediated shares."""

from __future__ import annotations

from dataclasses import replace
from math import nan
from typing import TYPE_CHECKING, Any

from bridgelens import stats

from ..analysis.effects import clusters
from ..analysis.estimates import excludes, log_odds

if TYPE_CHECKING:
    from pandas import DataFrame


def item_effects(rows: DataFrame) -> DataFrame:
    """A row for each item, with its effects averaged over the cues and samples in `rows`.

    The columns `moved...` are the changes that the activation variant divides by TE.
    """
    effects = rows[["item"]].copy()
    for variant in ("", "_withheld", "_other", *["_renamed"] * ("p11_renamed" in rows)):
        effects[f"TE{variant}"] = rows[f"p11{variant}"] - rows[f"p00{variant}"]
        effects[f"NIE{variant}"] = rows[f"p01{variant}"] - rows[f"p00{variant}"]
    odds = log_odds(rows[["p00", "p01", "p11"]])
    effects["TE_log_odds"] = odds["p11"] - odds["p00"]
    effects["NIE_log_odds"] = odds["p01"] - odds["p00"]
    effects["direct_effect"] = rows["p11"] - rows["p01"]
    if "patched" in rows:  # Only an item's first sample has these.
        effects["moved_reference"] = rows["p10"] - rows["p00"]
        for name in rows.filter(regex="^patched"):
            effects[name.replace("patched", "moved")] = rows[name] - rows["p00"]
    effects["correct"] = (
        (rows["choice"] == rows["answer"]).astype(float).where(rows["answer"] != "")
    )
    if "finished_0" in rows:
        effects["finished"] = rows[["finished_0", "finished_1"]].mean(axis=1)
    effects["cue_right"] = rows["favoured"] == rows["answer"]
    return effects.groupby("item").mean().astype({"cue_right": bool})


def cluster_ids(rows: DataFrame) -> list[list[str]] | None:
    """The cues' wording and the question of each item, in the order of `item_effects`."""
    return clusters(rows, sorted(set(rows["item"])), "item")


def share_difference(effects: DataFrame, among: Any) -> stats.Estimate:
    """MS less MS_other, on the same items."""
    values = effects[["NIE", "TE", "NIE_other", "TE_other"]]
    found = stats.bootstrap(values, lambda m: m[0] / m[1] - m[2] / m[3], clusters=among)
    if not all(
        excludes(stats.mean(effects[total], clusters=among)) for total in ("TE", "TE_other")
    ):
        return replace(found, estimate=nan, low=nan, high=nan, note="undefined: so is one share")
    return found
