"""Estimates and per-group values, from the rows of probe and patch stages."""

from __future__ import annotations

from dataclasses import asdict
from typing import Any

import numpy as np
import pandas as pd

from bridgelens import stats

from ..analysis.effects import Effect
from ..analysis.measures import PROBED, Measure
from .reading import Site

MEASURES = (
    *PROBED,
    Measure("held_out_accuracy", "accuracy on held-out episodes"),
    Measure("words_accuracy", "accuracy of a bag of words, held out"),
    Measure("over_words", "accuracy over a bag of words", "points"),
    Measure("embeddings_accuracy", "accuracy of the probe on input embeddings, held out"),
    Measure("untrained_accuracy", "accuracy of the probe on an untrained model, held out"),
)
BASELINES = ("words", "embeddings", "untrained")


def probe_estimates(rows: pd.DataFrame) -> pd.DataFrame:
    """Each site's measures. The intervals hold the probe and the site fixed.

    The columns are `measure, estimate, low, high, n, note, place, layer, chosen, best`.
    """
    tables, best = [], rows[rows["best"]]
    for (place, layer), here in rows.groupby(["place", "layer"], sort=False):
        test, held = (_by_group(here, best, prefix) for prefix in ("", "held_"))
        measures = {**_describe(test), **_describe(held)}
        found = pd.DataFrame(map(asdict, measures.values()), list(measures)).drop(columns="p")
        marks = {name: here[name].iloc[0] for name in ("chosen", "best")}  # the first seed's
        found = found.rename_axis("measure").reset_index()
        tables.append(found.assign(place=place, layer=layer, **marks))
    return pd.concat(tables, ignore_index=True)


class Probed:
    """A probe stage's results at its best site, group by group."""

    def __init__(self, rows: pd.DataFrame) -> None:
        self.best = rows.query("best")
        self._test, self._held = (_by_group(self.best, self.best, p) for p in ("", "held_"))
        self.baselines = [name for name in BASELINES if f"{name}_accuracy" in self._held]

    def accuracies(self) -> dict[str, stats.Estimate]:
        found = _describe(self._test) | _describe(self._held)
        return {name: value for name, value in found.items() if name.endswith("accuracy")}

    def selectivity(self, smallest: float = 0.0) -> Effect:
        values, shared = self._test["selectivity"], self._test.get("clusters")
        return Effect("selectivity", values, smallest, clusters=_as_list(shared))

    def over(self, baseline: str, smallest: float) -> Effect:
        """Accuracy on new words and templates, less a baseline's."""
        values, shared = (
            self._held[["held_out_accuracy", f"{baseline}_accuracy"]],
            self._held.get("clusters"),
        )
        how: dict[str, Any] = {"clusters": _as_list(shared), "within": (-1, 0.5)}
        return Effect(f"over_{baseline}", values, smallest, over_baseline, **how)


def patch_scores(rows: pd.DataFrame, value: str, site: Site | None = None) -> pd.DataFrame:
    """Each group's mean of `value`, with a column for each patch, by default at the best site."""
    here = rows["best"] if site is None else (rows["place"] == site[0]) & (rows["layer"] == site[1])
    found = rows[here].groupby(["group", "patch"])[value].mean()
    return found.unstack().rename_axis(columns=None)


def _by_group(rows: pd.DataFrame, best: pd.DataFrame, prefix: str) -> pd.DataFrame:
    """The test's or the held-out measures of a site, with a row of each seed in `rows`."""
    tables = []
    for row, top in zip(rows.to_dict("records"), best.to_dict("records"), strict=True):
        if prefix:
            baselines = (name for name in BASELINES if isinstance(row.get(f"{name}_correct"), list))
            found = {"held_out_accuracy": row["held_correct"]}
            found |= {f"{name}_accuracy": row[f"{name}_correct"] for name in baselines}
            found["over_words"] = np.subtract(
                row["held_correct"], row["words_correct"], dtype=float
            )
        else:
            control = np.mean(row["control_correct"], axis=0)
            found = {"accuracy": row["correct"], "control_accuracy": control}
            found["selectivity"] = row["correct"] - control
        groups = np.array(row[f"{prefix}groups"], dtype=str)
        table = pd.DataFrame(found, dtype=float).groupby(groups).mean()
        if f"{prefix}clusters" in top:
            table["clusters"] = pd.Series(top[f"{prefix}clusters"]).groupby(groups).first()
        tables.append(table)
    return pd.concat(tables).dropna(axis=1)


def _describe(table: pd.DataFrame) -> dict[str, stats.Estimate]:
    shared = _as_list(table.get("clusters"))
    return {
        name: (stats.rate if name.endswith("accuracy") else stats.mean)(values, clusters=shared)
        for name, values in table.drop(columns="clusters", errors="ignore").items()
    }


def _as_list(column: pd.Series | None) -> list[Any] | None:
    return None if column is None else column.tolist()


def over_baseline(means: np.ndarray) -> np.ndarray:
    """A baseline that does worse than chance would flatter the probe, so it counts as chance."""
    return means[0] - np.maximum(means[1], 0.5)
