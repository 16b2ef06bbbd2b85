"""Estimates and per-group values, from the rows of probe and patch stages."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import asdict
from typing import Any, Literal

import numpy as np
import pandas as pd

from bridgelens import stats

from ..analysis.effects import Effect, Fit, clusters
from ..analysis.measures import PROBED, Measure
from ..analysis.pooling import by_seed
from .patches import REFIT
from .reading import Site

MEASURES = (
    *PROBED,
    Measure("held_out_accuracy", "accuracy on held-out episodes"),
    Measure("words_accuracy", "accuracy of a bag of words, held out"),
    Measure("over_words", "accuracy over a bag of words", "points"),
    Measure("embeddings_accuracy", "accuracy of the probe on input embeddings, held out"),
    Measure("untrained_accuracy", "accuracy of the probe on an untrained model, held out"),
)
RIVALS = ("words", "embeddings", "untrained")
Value = Literal["shift", "tv", "separated"]


def probe_estimates(rows: pd.DataFrame) -> pd.DataFrame:
    """Each site's measures. The intervals hold the probe and the site fixed.

    The columns are `measure, estimate, low, high, n, note, place, layer, chosen, best`.
    """
    tables, best = [], rows[rows["best"]]
    for (place, layer), here in rows.groupby(["place", "layer"], sort=False):
        test, held = (_by_group(here, best, prefix) for prefix in ("", "held_"))
        measures = {**_described(test), **_described(held)}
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
        self.rivals = [name for name in RIVALS if f"{name}_accuracy" in self._held]
        self._step = len(self._test) / self.best["groups"].map(len).sum()

    def accuracies(self) -> dict[str, stats.Estimate]:
        found = _described(self._test) | _described(self._held)
        return {name: value for name, value in found.items() if name.endswith("accuracy")}

    def selectivity(self, smallest: float = 0.0) -> Effect:
        values, shared = self._test["selectivity"], self._test.get("clusters")
        fit = self._fit(lambda row: row["refit_correct"], "groups")
        return Effect(
            "selectivity", values, smallest, clusters=_listed(shared), fit=fit, step=self._step
        )

    def over(self, rival: str, smallest: float) -> Effect:
        """Accuracy on new words and templates, less a rival's."""

        def refitted(row: Any) -> np.ndarray:
            theirs = np.array(row.get(f"refit_{rival}_correct", [row[f"{rival}_correct"]]), float)
            theirs[theirs.mean(axis=1) < 0.5] = 0.5
            return row["refit_held_correct"] - theirs

        values = self._held[["held_out_accuracy", f"{rival}_accuracy"]]
        shared, fit = _listed(self._held.get("clusters")), self._fit(refitted, "held_groups")
        return Effect(
            f"over_{rival}",
            values,
            smallest,
            _over_rival,
            clusters=shared,
            fit=fit,
            step=self._step,
            within=(-1, 0.5),
        )

    def _fit(self, refitted: Callable[[Any], Any], groups: str) -> Fit:
        """`refitted` gives a seed's `[refit, episode]` effects, and `groups` names their column."""
        seeds = [row for row in self.best.to_dict("records") if len(row[groups])]
        if "refit_correct" not in self.best or not seeds:
            return Fit()
        tables = (
            pd.DataFrame(np.transpose(refitted(row)), dtype=float).groupby(np.array(row[groups]))
            for row in seeds
        )
        return between([table.mean().to_numpy().T for table in tables])


def between(effects: list[np.ndarray]) -> Fit:
    """From each seed's `[refit, group]` effects.

    Refits also differ by the groups that each happens to get right. That shrinks as groups are
    added, and their own variance covers it, so a two-way analysis of variance takes it off.
    """
    variances = []
    for one in effects:
        means, (refits, groups) = one.mean(axis=1), one.shape
        left = one - means[:, None] - one.mean(axis=0) + one.mean()
        noise = (left**2).sum() / ((refits - 1) * max(groups - 1, 1) * groups)
        variances.append(max(0.0, float(np.var(means, ddof=1) - noise)))
    return Fit.pooled(variances, len(effects[0]))


def patch_scores(rows: pd.DataFrame, value: Value, site: Site | None = None) -> pd.DataFrame:
    """Each group's mean of `value`, with a column for each patch, by default at the best site."""
    here = rows["best"] if site is None else (rows["place"] == site[0]) & (rows["layer"] == site[1])
    found = rows[here & (rows["patch"] != REFIT)].groupby(["group", "patch"])[value].mean()
    return found.unstack().rename_axis(columns=None)


def patch_effect(
    name: str, rows: pd.DataFrame, value: Value, rival: pd.DataFrame | float | str, smallest: float
) -> Effect:
    """The probed subspace's `value` at the best site, less another patch's or other rows'."""
    scores, other = patch_scores(rows, value), None
    if isinstance(rival, pd.DataFrame):
        other, rival = rival, patch_scores(rival, value)["subspace"]
    lead = (scores["subspace"] - (scores[rival] if isinstance(rival, str) else rival)).dropna()
    if "item" in rows:  # In the order of Design B's other estimates.
        lead = lead.sort_index(key=lambda groups: groups.astype(int))
    fit, step = refit(rows, value, other), float(value == "separated")
    return Effect(name, lead, smallest, clusters=clusters(rows, lead.index), fit=fit, step=step)


def refit(rows: pd.DataFrame, value: Value, rival: pd.DataFrame | None = None) -> Fit:
    """How much `value` differs between refitted probes, each of which patched some of the groups.

    What two groups' changes have in common under one refit is that refit's own. With `rival`, it
    is the lead over those rows that differs: a refit that moves both alike leaves it as it was.
    """
    variances, count = [], 0
    theirs = _changes(rival, value) if rival is not None and REFIT in set(rival["patch"]) else 0
    for some in by_seed(rows):
        if len(change := (_changes(some, value) - theirs).dropna()) < 2:
            continue
        draws = some[some["patch"] == REFIT].groupby("group")["draw"].first().loc[change.index]
        change = change - change.mean()
        sums, sizes = change.groupby(draws).sum(), draws.value_counts()
        pairs, count = (sizes * (sizes - 1)).sum(), len(sizes)
        if pairs < count:
            variances.append(change.var())
        else:  # Centring took the mean of the refits out, and left a share of the noise in.
            common = ((sums**2).sum() - (change**2).sum()) / pairs + change.var() / len(change)
            variances.append(max(0.0, common * count / max(1, count - 1)))
    return Fit.pooled(variances, count)


def _changes(rows: pd.DataFrame, value: Value) -> pd.Series:
    """Each group's `value` along its refitted probe, less that along the probe itself."""
    again = rows[rows["patch"] == REFIT].groupby("group")[value].mean()
    return again - patch_scores(rows, value)["subspace"]


def _by_group(rows: pd.DataFrame, best: pd.DataFrame, prefix: str) -> pd.DataFrame:
    """The test's or the held-out measures of a site, with a row of each seed in `rows`."""
    tables = []
    for row, top in zip(rows.to_dict("records"), best.to_dict("records"), strict=True):
        if prefix:
            rivals = (name for name in RIVALS if isinstance(row.get(f"{name}_correct"), list))
            found = {"held_out_accuracy": row["held_correct"]}
            found |= {f"{name}_accuracy": row[f"{name}_correct"] for name in rivals}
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


def _described(table: pd.DataFrame) -> dict[str, stats.Estimate]:
    shared = _listed(table.get("clusters"))
    return {
        name: (stats.rate if name.endswith("accuracy") else stats.mean)(values, clusters=shared)
        for name, values in table.drop(columns="clusters", errors="ignore").items()
    }


def _listed(column: pd.Series | None) -> list[Any] | None:
    return None if column is None else column.tolist()


def _over_rival(means: np.ndarray) -> np.ndarray:
    """A rival that does worse than chance would flatter the probe, so it counts as chance."""
    return means[0] - np.maximum(means[1], 0.5)
