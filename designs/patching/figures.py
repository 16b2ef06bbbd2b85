"""Layer curves, with a panel for each place. A dotted line marks its chosen layer."""

from __future__ import annotations

import pandas as pd
from matplotlib.figure import Figure

from bridgelens import stats

from ..analysis.figures import curves
from .scores import patch_scores

_PROBES = {
    "accuracy": "new templates",
    "control_accuracy": "control tasks",
    "held_out_accuracy": "held out",
    "words_accuracy": "bag of words, held out",
}
_PATCHES = {"subspace": "probed subspace", "random": "random subspace", "whole": "whole residual"}


def probe_figure(estimates: pd.DataFrame) -> Figure:
    """Accuracy by layer, from `probe_estimates`."""
    points = estimates.assign(series=estimates["measure"].map(_PROBES), panel=estimates["place"])
    return curves(points.dropna(subset="series").to_dict("records"), "accuracy")


def patch_figure(rows: pd.DataFrame) -> Figure:
    """The patches' effects by layer, from a patch stage's rows."""
    points = []
    sites = rows[rows["patch"] == "whole"].drop_duplicates(["place", "layer"])
    for place, layer, chosen in sites[["place", "layer", "chosen"]].to_numpy():
        scores = patch_scores(rows, "tv", (place, layer))
        where = {"panel": place, "layer": layer, "chosen": chosen}
        points += [where | vars(stats.mean(scores[p])) | {"series": s} for p, s in _PATCHES.items()]
    return curves(points, "total variation")
