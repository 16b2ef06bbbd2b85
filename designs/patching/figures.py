"""Layer curves, with a panel for each place. A dotted line marks its chosen layer."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Literal

import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from bridgelens import stats

from .scores import patch_scores

BLUE, RED, GREEN, GREY = "#0072b2", "#d55e00", "#009e73", "#7a828c"
_PROBES = {
    "accuracy": ("new templates", BLUE, "o-"),
    "held_out_accuracy": ("held out", GREEN, "^-"),
    "control_accuracy": ("control tasks", RED, "s--"),
    "words_accuracy": ("bag of words, held out", GREY, "--"),
}
_PATCHES = {
    "subspace": ("probed subspace", BLUE, "o-"),
    "whole": ("whole residual", GREEN, "^-"),
    "random": ("random subspace", GREY, "s--"),
}
_AXES = {"tv": "total variation", "shift": "shift in probability"}


def probe_figure(estimates: pd.DataFrame) -> Figure:
    """Accuracy by layer, from `probe_estimates`."""
    return _curves(estimates, _PROBES, "accuracy")


def patch_figure(rows: pd.DataFrame, value: Literal["shift", "tv"]) -> Figure:
    """The patches' effects by layer, from a patch stage's rows."""
    points = []
    for place, layer, chosen in rows[["place", "layer", "chosen"]].drop_duplicates().to_numpy():
        scores = patch_scores(rows, value, (place, layer))
        where = {"place": place, "layer": layer, "chosen": chosen}
        points += [where | vars(stats.mean(scores[p])) | {"measure": p} for p in _PATCHES]
    return _curves(pd.DataFrame(points), _PATCHES, _AXES[value])


def _curves(table: pd.DataFrame, series: Mapping[str, tuple[str, str, str]], unit: str) -> Figure:
    places = table.groupby("place", sort=False)
    figure = Figure((min(9, 3 + 3 * len(places)), 3.4), layout="constrained")
    panels = figure.subplots(1, len(places), sharey=True, squeeze=False)[0]
    for ax, (place, rows) in zip(panels, places, strict=True):
        for measure, (name, colour, style) in series.items():
            if len(curve := rows[rows["measure"] == measure]):
                x = curve["layer"]
                ax.plot(x, curve["estimate"], style, color=colour, markersize=4, label=name)
                ax.fill_between(x, curve["low"], curve["high"], color=colour, alpha=0.15, lw=0)
        ax.axvline(rows.loc[rows["chosen"], "layer"].iloc[0], color="black", lw=0.8, ls=":")
        ax.set_title(place, parse_math=False)
        ax.set_xlabel("layer")
        ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    panels[0].set_ylabel(unit)
    handles = panels[0].get_legend_handles_labels()
    figure.legend(*handles, loc="outside lower center", ncols=len(series), frameon=False)
    return figure
