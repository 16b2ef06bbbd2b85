"""Judging a probe as a detector of one class: AUROC, recall at few false alarms, Brier score."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import numpy as np
import pandas as pd
import scipy.special
import scipy.stats
from jaxtyping import Bool, Float, Int
from sklearn.metrics import brier_score_loss, roc_auc_score, roc_curve

from bridgelens import stats

from .inputs import DataError, MissingKey
from .scores import grouped_mean, grouped_rate, margin_of, no_surer_than_perfect, table_of, widen

PERCENTS = (1, 5)
"""The false-positive rates that tables show."""
Scores = Float[np.ndarray, " example"]


def positive_scores(probe: Any, x: Any, positive: Any) -> Scores:
    """A classifier's scores for one class against the rest: log-odds, if it has probabilities."""
    if hasattr(probe, "_all_scores"):
        return against_rest(probe._all_scores(x), probe.classes_, positive)
    if hasattr(probe, "predict_proba"):
        return against_rest(np.log(probe.predict_proba(x).clip(1e-300)), probe.classes_, positive)
    found = probe.decision_function(x) if hasattr(probe, "decision_function") else None
    found = probe.predict(x)[:, None] == probe.classes_ if found is None else found
    found = found if found.ndim == 2 else np.column_stack([np.zeros_like(found), found])
    return against_rest(found.astype(float), probe.classes_, positive)


def against_rest(scores: Float[np.ndarray, "example label"], classes: Any, positive: Any) -> Scores:
    if not (is_it := np.asarray(classes) == positive).any():  # A control task may lack the class.
        return np.full(len(scores), -1e3)
    return scores[:, is_it][:, 0] - scipy.special.logsumexp(scores[:, ~is_it], axis=1)


class Thresholds(dict[float, float]):
    """The score at which a probe flags an example, for each false-positive rate that has one."""

    def __missing__(self, rate: Any) -> NoReturn:
        known = f"thresholds only for the rates {list(self)}" if self else "no thresholds"
        raise MissingKey(
            f"This probe has {known}, and none for {rate!r}. Training sets one for 0.01 if the "
            "validation split has at least 100 negative examples, and for 0.05 if it has 20. Train "
            "on more negatives or, for another rate, call threshold_at(rate) on the result of "
            "probes.train."
        )


@dataclass(frozen=True, eq=False)
class Detection:
    """A detector's scores on the test split, and on the validation split for its thresholds."""

    true: Bool[np.ndarray, " test"]
    scores: Float[np.ndarray, " test"]
    validation_true: Bool[np.ndarray, " validation"]
    validation_scores: Float[np.ndarray, " validation"]
    is_log_odds: bool

    def only(self, which: Bool[np.ndarray, " test"]) -> Detection:
        return replace(self, true=self.true[which], scores=self.scores[which])

    @property
    def auroc(self) -> float:
        has_both = 0 < self.true.sum() < len(self.true)
        return float(roc_auc_score(self.true, self.scores)) if has_both else math.nan

    @property
    def brier(self) -> float:
        chances = scipy.special.expit(self.scores)
        found = brier_score_loss(self.true, chances, pos_label=True)
        return float(found) if self.is_log_odds else math.nan

    def too_few(self, rate: float) -> str:
        """Why no threshold can be set for this rate, or an empty string."""
        if not 0 < rate < 1:
            raise DataError(f"The false-positive rate is {rate!r}. Give a share, such as 0.01.")
        have, need = np.sum(~self.validation_true), math.ceil(1 / rate - 1e-9)
        if have < need:
            return f"too few negatives for this rate: validation has {have}, and needs {need}"
        return "" if self.validation_true.any() else "validation has no positive example"

    def threshold(self, rate: float) -> float:
        """The lowest at which no more than this share of validation's negatives are flagged."""
        curve = roc_curve(self.validation_true, self.validation_scores, drop_intermediate=False)
        return float(curve[2][curve[0] <= rate][-1])

    @property
    def thresholds(self) -> Thresholds:
        """For those of the usual rates that can be measured."""
        rates = (percent / 100 for percent in PERCENTS)
        return Thresholds({rate: self.threshold(rate) for rate in rates if not self.too_few(rate)})

    def terms(self) -> dict[str, tuple[Scores, str]]:
        """For each measure, numbers whose mean it is, and why there are none if so.

        A number is NaN for an example that the measure leaves out. For AUROC they are DeLong's
        placements, scaled so that their mean also has its variance.
        """
        true, nothing = self.true, np.full(len(self.true), np.nan)
        found = {"auroc": (nothing, "the test examples are all of one class")}
        if not math.isnan(auroc := self.auroc):
            ranks = scipy.stats.rankdata(self.scores)
            for side in (true, ~true):
                ranks[side] -= scipy.stats.rankdata(self.scores[side])
            placed = np.where(true, ranks / np.sum(~true), 1 - ranks / true.sum())
            shares = np.where(true, true.mean(), 1 - true.mean())
            found["auroc"] = auroc + (placed - auroc) / shares, ""
        for percent in PERCENTS:
            why = self.too_few(percent / 100)
            flagged = nothing if why else self.scores >= self.threshold(percent / 100)
            for name, side in [("recall", true), ("false_positives", ~true)]:
                lacks = "" if side.any() else "there are no such test examples"
                found[f"{name}_at_{percent}"] = np.where(side, flagged, np.nan), why or lacks
        errors = (scipy.special.expit(self.scores) - true) ** 2
        return found | {"brier": (errors, "") if self.is_log_odds else (nothing, _NO_CHANCES)}


_NO_CHANCES = "this probe gives no probabilities"


def estimates(
    detections: Sequence[Detection], groups: Int[np.ndarray, " test"], prefix: str = ""
) -> pd.DataFrame:
    """Each measure with its 95% interval. Of several control tasks, it takes the mean."""
    terms, rows = [detection.terms() for detection in detections], {}
    for name in terms[0]:
        draws = [
            _estimate(name, *one[name], d.true, groups)
            for one, d in zip(terms, detections, strict=True)
        ]
        known = [draw for draw in draws if not math.isnan(draw.estimate)] or draws
        ends = np.array([[draw.estimate, draw.low, draw.high] for draw in known])
        mean = dict(zip(("estimate", "low", "high"), ends.mean(axis=0), strict=True))
        rows[prefix + name] = widen(replace(known[0], **mean), margin_of(ends[:, 0]), 0, 1)
    return table_of(list(rows.values()), list(rows))


def lead(ours: Detection, baseline: Detection, groups: Any, name: str) -> pd.DataFrame:
    """By how much the AUROC exceeds a baseline's on the same examples."""
    (first, why), (second, _) = (detection.terms()["auroc"] for detection in (ours, baseline))
    return table_of([_missing(why) if why else grouped_mean(first - second, groups)], [name])


def _missing(why: str) -> stats.Estimate:
    return stats.Estimate(math.nan, math.nan, math.nan, 0, note=why)


def _estimate(name: str, terms: Scores, why: str, true: Any, groups: Any) -> stats.Estimate:
    if why:
        return _missing(why)
    if name == "auroc":  # So many pairs are independent of each other.
        pairs = min(len(np.unique(groups[side])) for side in (true, ~true))
        if np.ptp(terms) == 0 and terms[0] in (0, 1):
            return stats.rate(np.full(pairs, terms[0]))
        return no_surer_than_perfect(grouped_mean(terms, groups), pairs)
    known = ~np.isnan(terms)
    return (grouped_rate if "_at_" in name else grouped_mean)(terms[known], groups[known])
