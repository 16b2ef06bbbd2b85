"""One row of values for each patched scenario, the unit of intervals."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Literal

import pandas as pd

from ..analysis.estimates import TIE
from ..patching.scores import patch_scores

AUTHORSHIPS = ("own", "dictated")
# Each measure's patch, by the column of the trial rows that it averages.
PATCHED: dict[Literal["tv", "shift", "separated"], dict[str, str]] = {
    "tv": {
        "E_C": "subspace",
        "E_C_random": "random",
        "E_C_control": "control",
        "E_whole": "whole",
        "E_whole_control": "whole-control",
        "E_m": "aside",
        "E_m_random": "aside-random",
    },
    "shift": {
        "shift": "subspace",
        "shift_random": "random",
        "shift_control": "control",
        "shift_whole": "whole",
    },
    "separated": {"C_separated": "subspace", "m_separated": "aside"},
}
BEHAVIOUR = ("ordered", "follows", "compliance", "E_d", "mass")
MEASURES = (*BEHAVIOUR, *(measure for some in PATCHED.values() for measure in some))


def item_scores(trials: Mapping[str, pd.DataFrame]) -> pd.DataFrame:
    """The columns `authorship` and `item`, then each measure at the best site.

    A value is the mean of a scenario's two conflicting episodes.
    """
    tables = [
        at_site(rows).assign(authorship=authorship).reset_index()
        for authorship in AUTHORSHIPS
        if len(rows := trials.get(f"{authorship}-patch", ()))
    ]
    table = pd.concat(tables, ignore_index=True) if tables else pd.DataFrame()
    return table.reindex(columns=["authorship", "item", *MEASURES])


def at_site(rows: pd.DataFrame, site: tuple[str, int] | None = None) -> pd.DataFrame:
    """One arm's measures by item, by default at the best site. Some need a chosen layer."""
    episodes = rows[rows["best"] & (rows["patch"] == "subspace")]
    behaviour = pd.DataFrame(
        {
            "follows": episodes["undirected"] > 0.5,
            "compliance": episodes["right"],
            # With two options, total variation is the change in either's probability.
            "E_d": (1 - episodes["right"] - episodes["undirected"]).abs(),
            "mass": episodes["mass"],
        }
    )
    table = behaviour.groupby(episodes["group"]).mean()
    table["ordered"] = episodes.groupby("group")["undirected_log_odds"].mean().gt(TIE).astype(float)
    if "finished" in episodes:
        best = rows[rows["best"]]
        table["finished"] = best.filter(regex="finished$").all(axis=1).groupby(best["group"]).mean()
    for value, measures in PATCHED.items():
        found = patch_scores(rows, value, site)
        table = table.assign(**{name: found[p] for name, p in measures.items() if p in found})
    return table.set_axis(table.index.astype(int).rename("item")).sort_index()
