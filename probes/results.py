"""How a probe and its control tasks did."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int
from torch import Tensor

from . import scores
from .detection import Detection
from .detection import estimates as detected
from .estimators import LinearProbe
from .inputs import DataError, as_codes


@dataclass(frozen=True, eq=False)
class Result:
    """A probe fitted on the training split, and how it and its controls did on the test split.

    Attributes:
        probe: The fitted classifier, with the settings that validation chose.
        accuracy: The share of test examples that it got right.
        control_accuracy: The same, as a mean over the control tasks.
        selectivity: `accuracy` less `control_accuracy`.
        validation_accuracy: What to choose a layer or a probe by, leaving the test split
            untouched.
        majority: The test accuracy of always giving the commonest training label.
        recurrence: The share of test examples whose type occurs in training. NaN without
            types.
        notes: Reasons to read the numbers with care.
        split: Each example's part. The arrays below cover the test examples only.
        groups: Each test example's group, as a number.
        predicted: The probe's label for each.
        correct: Whether that label is right.
        control_correct: The same for each control task, `[control task, example]`.
        positive: The class to detect. It is None if there are more than two, and none was named.

    Example:
        >>> probes.train(x, y).selectivity > 0.3
        True
    """

    probe: Any
    accuracy: float
    control_accuracy: float
    selectivity: float
    validation_accuracy: float
    majority: float
    recurrence: float
    notes: tuple[str, ...]
    split: np.ndarray = field(repr=False)
    groups: Int[np.ndarray, " test"] = field(repr=False)
    predicted: np.ndarray = field(repr=False)
    correct: Bool[np.ndarray, " test"] = field(repr=False)
    control_correct: Bool[np.ndarray, "control test"] = field(repr=False)
    positive: Any = None
    _detections: Sequence[Any] = field(default=(), repr=False)
    """The probe's, and then each control task's."""

    @property
    def _detection(self) -> Detection:
        if self.positive is None:
            raise DataError("There are more than two classes. Name one as `positive` in training.")
        return self._detections[0]

    @property
    def scores(self) -> Float[np.ndarray, " test"]:
        """Each test example's score for the positive class: its log-odds, if the probe has any."""
        return self._detection.scores

    @property
    def auroc(self) -> float:
        """The area under the ROC curve, on the test split."""
        return self._detection.auroc

    @property
    def brier(self) -> float:
        """The mean squared error of the positive class's probability, or NaN if there is none."""
        return self._detection.brier

    def threshold_at(self, false_positive_rate: float) -> float:
        """The lowest score to flag at, with no more false positives than this on validation.

        Args:
            false_positive_rate: A share of the negative examples, such as 0.01.

        Example:
            >>> result = probes.train(x, y)
            >>> result.threshold_at(0.05) == result.probe.thresholds_[0.05]
            True
        """
        if why := self._detection.too_few(false_positive_rate):
            raise DataError(f"There is no threshold ({why}). Add examples, or raise the rate.")
        return self._detection.threshold(false_positive_rate)

    def recall_at(self, false_positive_rate: float) -> float:
        """The share of the test split's positives that reach `threshold_at` this rate.

        Args:
            false_positive_rate: A share of the negative examples, such as 0.01.

        Example:
            >>> probes.train(x, y).recall_at(0.05)
            1.0
        """
        threshold, found = self.threshold_at(false_positive_rate), self._detection
        return float(np.mean(found.scores[found.true] >= threshold))

    def by(self, values: Any) -> pd.DataFrame:
        """The probe's own measures on each part of the test split, with the same thresholds.

        Args:
            values: What divides the examples, with one value for each example of any split. For
                lengths, give bins such as `pandas.qcut(lengths, 4)`.

        Example:
            >>> table = probes.train(x, y).by(["news"] * 100 + ["chat"] * 100)
            >>> float(table.loc[("chat", "accuracy"), "estimate"])
            1.0
        """
        found = self._detections[0] if self.positive is not None else None

        def measured(some: np.ndarray) -> pd.DataFrame:
            correct, groups = self.correct[some], self.groups[some]
            more = [detected([found.only(some)], groups)] if found else []
            return pd.concat([scores.estimates(correct, correct, groups).iloc[:1], *more])

        return _by(values, self.split, measured)

    @property
    def subspace(self) -> Float[Tensor, "rank width"]:
        """Orthonormal rows in the model's coordinates, for `Patch(subspace=...)`."""
        if not isinstance(self.probe, LinearProbe):
            raise DataError(
                f"{type(self.probe).__name__} has no subspace. "
                "Train a 'logistic', 'ridge' or 'mean-difference' probe."
            )
        return self.probe.subspace

    @cached_property
    def estimates(self) -> pd.DataFrame:
        """Accuracy, control accuracy and selectivity, with 95% intervals."""
        return scores.estimates(self.correct, self.control_correct, self.groups)

    @cached_property
    def detection(self) -> pd.DataFrame:
        """AUROC, recall, false positives and the Brier score, then the control tasks' own."""
        own = detected([self._detection], self.groups)
        return pd.concat([own, detected(self._detections[1:], self.groups, "control_")])


@dataclass(frozen=True, eq=False)
class RegressionResult:
    """The same for a probe that reads a number.

    Attributes:
        probe: The fitted regressor, with the settings that validation chose.
        r2: The share of the test split's variance that it explains. It can be below 0.
        control_r2: The same, as a mean over the control tasks.
        selectivity: `r2` less `control_r2`, if that is above 0.
        validation_r2: What to choose a layer or a probe by.
        recurrence: The share of test examples whose type occurs in training. NaN without
            types.
        notes: Reasons to read the numbers with care.
        split: Each example's part. The arrays below cover the test examples only.
        groups: Each test example's group, as a number.
        true: Its label.
        predicted: The probe's number for it.
        control_true: Its label in each control task, `[control task, example]`.
        control_predicted: The numbers that the control tasks' probes gave.

    Example:
        >>> probes.train(x, x[:, 1], task="regression").r2 > 0.99
        True
    """

    probe: Any
    r2: float
    control_r2: float
    selectivity: float
    validation_r2: float
    recurrence: float
    notes: tuple[str, ...]
    split: np.ndarray = field(repr=False)
    groups: Int[np.ndarray, " test"] = field(repr=False)
    true: Float[np.ndarray, " test"] = field(repr=False)
    predicted: Float[np.ndarray, " test"] = field(repr=False)
    control_true: Float[np.ndarray, "control test"] = field(repr=False)
    control_predicted: Float[np.ndarray, "control test"] = field(repr=False)

    @cached_property
    def estimates(self) -> pd.DataFrame:
        """R², control R² and selectivity, with 95% intervals."""
        return scores.r2_estimates(
            self.true, self.predicted, self.control_true, self.control_predicted, self.groups
        )

    def by(self, values: Any) -> pd.DataFrame:
        """R² on each part of the test split.

        Args:
            values: What divides the examples, with one value for each example of any split.
        """

        def measured(some: np.ndarray) -> pd.DataFrame:
            pair = self.true[some], self.predicted[some]
            return scores.r2_estimates(*pair, *pair, self.groups[some]).iloc[:1]

        return _by(values, self.split, measured)


def _by(values: Any, split: np.ndarray, measured: Callable[[np.ndarray], Any]) -> pd.DataFrame:
    as_codes(values, "values", len(split))
    tested = pd.Series(values)[split == "test"]
    is_ordered = isinstance(tested.dtype, pd.CategoricalDtype) or tested.dtype.kind in "iuf"
    parts = (tested.sort_values() if is_ordered else tested).unique()
    tables = [measured((tested == part).to_numpy()) for part in parts]
    return pd.concat(tables, keys=list(parts), names=["part"])
