"""How a probe and its control tasks did."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int
from torch import Tensor

from . import scores
from .estimators import LinearProbe
from .inputs import DataError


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
