"""Estimates from the rows. The baselines and the erasure are optional stages."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import fields
from math import log2
from typing import Any

import numpy as np
import pandas as pd

from bridgelens.probes import detection, scores
from bridgelens.probes.detection import Detection
from bridgelens.probes.erasing import EFFECTS

TEXT, UNCOPIED = "the text alone", "without near-copies"
FILE, LENGTH = "test file", "characters"
ERASED = dict(
    zip(scores.ERASED, ("concept erased", "random erased", "concept - random"), strict=True)
)
REFITTED = {
    "predicted_before": "new probe, nothing erased",
    "predicted_after": "new probe, concept erased",
}


def best(fits: pd.DataFrame, probe: str) -> Any:
    """A probe's row at the site where it did best on validation."""
    fits = fits[fits["probe"] == probe]
    return fits.loc[fits.filter(like="validation_").iloc[:, 0].idxmax()]


def detection_columns(some: Sequence[Detection | None], prefix: str = "") -> dict[str, Any]:
    """Detections as the columns of a row, each with an entry for each detection."""
    found = [vars(one) for one in some if one]
    names = found[0] if found else ()
    return {f"{prefix}detected_{k}": [np.asarray(x[k]).tolist() for x in found] for k in names}


def detections(row: Any, prefix: str = "") -> list[Detection]:
    columns = (getattr(row, f"{prefix}detected_{part.name}", ()) for part in fields(Detection))
    return [Detection(*map(np.array, parts)) for parts in zip(*columns, strict=True)]


class Scorer:
    """Scores predictions of the test examples' labels: by accuracy, or by R²."""

    def __init__(self, test: pd.DataFrame, is_regression: bool) -> None:
        self.true = test["label"].to_numpy(float if is_regression else object)
        self.groups, self.is_regression = test["group"], is_regression
        self.codes = pd.factorize(self.groups)[0]
        self.score = "r2" if is_regression else "accuracy"

    def with_controls(self, row: Any) -> pd.DataFrame:
        if self.is_regression:
            control = row.control_true, row.control_predicted
            return scores.r2_estimates(self.true, row.predicted, *control, self.groups)
        return scores.estimates(self._right(row.predicted), row.control_correct, self.groups)

    def against(self, predicted: Any, baseline: Any, name: str) -> pd.DataFrame:
        """The baseline's score, and the lead over it on the same examples."""
        names = {f"control_{self.score}": f"{name}_{self.score}", "selectivity": f"over_{name}"}
        return self._compare(predicted, baseline).iloc[1:].rename(names)

    def alone(self, predicted: Any) -> pd.DataFrame:
        return self._compare(predicted, predicted).iloc[:1]

    def as_detector(self, row: Any, text: Any) -> Iterator[pd.DataFrame]:
        """AUROC and the like, beside the same controls and baselines as accuracy."""
        if not (found := detections(row)):
            return
        yield detection.estimates(found[:1], self.codes)
        if found[1:]:
            yield detection.estimates(found[1:], self.codes, "control_")
        if text is not None:
            (blank,), (words,) = detections(row, "untrained_"), detections(text)
            yield detection.estimates([blank], self.codes, "untrained_")
            yield detection.lead(found[0], blank, self.codes, "auroc_over_untrained")
            yield detection.lead(found[0], words, self.codes, "auroc_over_text")

    def _compare(self, predicted: Any, baseline: Any) -> pd.DataFrame:
        if self.is_regression:
            return scores.r2_estimates(self.true, predicted, self.true, baseline, self.groups)
        return scores.estimates(self._right(predicted), self._right(baseline), self.groups)

    def _right(self, predicted: Any) -> np.ndarray:
        return self.true == np.asarray(predicted, dtype=object)


def estimates(trials: Mapping[str, pd.DataFrame], is_regression: bool) -> pd.DataFrame:
    fits, examples = trials["probes"], trials["examples"]
    train, test = (examples[examples["split"] == part] for part in ("train", "test"))
    judge = Scorer(test, is_regression)
    text = trials["text"].iloc[0] if "text" in trials else None

    tables = []
    for row in fits.itertuples():
        found = [judge.with_controls(row)]
        if text is not None:
            found.append(judge.against(row.predicted, row.untrained_predicted, "untrained"))
            found.append(judge.against(row.predicted, text.predicted, "text").iloc[1:])
            if row.probe == "logistic":
                found += [_code(row.bits, train), _code(row.untrained_bits, train, "untrained_")]
        found += judge.as_detector(row, text)
        where = {"condition": f"{row.probe} {row.site}", "probe": row.probe, "site": row.site}
        tables.append(pd.concat(found).assign(**where))

    for place, (name, guess) in enumerate(_guesses(train, test, is_regression)):
        tables.append(judge.alone(guess).assign(condition=name))
        if not place and text is not None and not is_regression:
            tables.append(_code(text.bits, train).assign(condition=name))
    if text is not None:
        found = [judge.alone(text.predicted), *judge.as_detector(text, None)]
        tables.append(pd.concat(found).assign(condition=TEXT))

    chosen = best(fits, fits["probe"].iloc[0])
    for name, some in parts(test):
        judged = Scorer(test[some], is_regression)
        found = [judged.alone(np.array(chosen.predicted)[some])]
        found += [detection.estimates([x.only(some)], judged.codes) for x in detections(chosen)[:1]]
        tables.append(pd.concat(found).assign(condition=name))
    for row in trials.get("erasure", pd.DataFrame()).itertuples():
        effects = scores.against_random(
            {name: getattr(row, name) for name in EFFECTS}, test["group"]
        )
        tables.append(effects.rename(ERASED, level="condition").reset_index("condition"))
        tables += [judge.alone(getattr(row, k)).assign(condition=c) for k, c in REFITTED.items()]
    return pd.concat(tables).reset_index().set_index("condition").reset_index()


def parts(test: pd.DataFrame) -> Iterator[tuple[str, np.ndarray]]:
    """The parts of the test split on which the chosen probe is also judged apart."""
    if 0 < (new := test["near_copy"].isna().to_numpy()).sum() < len(test):
        yield UNCOPIED, new
    files, lengths = test["held_out"].to_numpy(int), (test["stop"] - test["start"]).to_numpy()
    for number in np.unique(files) if np.ptp(files) else ():
        yield f"{FILE} {number}", files == number
    quarters = np.searchsorted(np.quantile(lengths, [0.25, 0.5, 0.75]), lengths)
    for some in (quarters == quarter for quarter in np.unique(quarters) if np.ptp(quarters)):
        yield f"test texts of {lengths[some].min()} to {lengths[some].max()} {LENGTH}", some


def _guesses(
    train: pd.DataFrame, test: pd.DataFrame, is_regression: bool
) -> Iterator[tuple[str, Any]]:
    """What the training labels alone would predict."""
    if is_regression:
        labels = train["label"].astype(float)
        name, usual, by_type = "mean label", labels.mean(), labels.groupby(train["type"]).mean()
    else:
        counted = train.value_counts(["type", "label"]).reset_index().drop_duplicates("type")
        name, usual = "commonest label", train["label"].mode()[0]
        by_type = counted.set_index("type")["label"]
    yield name, [usual] * len(test)
    if len(by_type):
        yield f"{name} of the type", test["type"].map(by_type).fillna(usual)


def _code(bits: float, train: pd.DataFrame, prefix: str = "") -> pd.DataFrame:
    uniform = len(train) * log2(train["label"].nunique())
    names = pd.Index([f"{prefix}kilobits", f"{prefix}compression"], name="measure")
    note = "no interval: one order of the training examples"
    return pd.DataFrame(
        {"estimate": [bits / 1000, uniform / bits], "n": len(train), "note": note}, names
    )
