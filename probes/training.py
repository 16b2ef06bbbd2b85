"""Training a probe beside its control tasks, and judging both on held-out groups."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int
from sklearn.base import BaseEstimator, clone, is_classifier
from torch import Tensor

from . import scores
from .estimators import LinearProbe, LogisticProbe, MeanDifferenceProbe, MLPProbe, RidgeProbe
from .inputs import DataError, as_codes, as_features, as_labels
from .tasks import PARTS, checked_split, control_task, generator, grouped_split

ProbeSpec: TypeAlias = str | BaseEstimator | Sequence[BaseEstimator]
"""A probe's name, a scikit-learn classifier, or several to choose among."""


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


def train(
    x: Any,
    y: Any,
    *,
    types: Any = None,
    groups: Any = None,
    seed: int = 0,
    probe: ProbeSpec = "logistic",
    controls: int = 5,
    split: Any = None,
) -> Result:
    """Fit a probe and its control tasks, and judge both on held-out groups.

    Args:
        x: Activations `[example, width]`.
        y: Each example's label.
        types: Each example's type, such as its word, which gets one random label in each
            control task. Without types, the labels are shuffled among the examples, which is
            a weaker control.
        groups: Each example's group, such as its sentence, which stays on one side of the
            split. By default each example is its own.
        seed: Seeds the split, the control tasks and the "mlp" probe.
        probe: "logistic", "ridge", "mean-difference", "mlp", a scikit-learn classifier or a
            list of such classifiers. Its settings are chosen on the validation split, and
            serve the controls too.
        controls: The number of control tasks.
        split: Each example's part, "train", "validation" or "test", in place of
            `grouped_split(y, groups, seed=seed)`.
    """
    x = as_features(x)
    return Task(y, len(x), types, groups, seed, controls, split).fit(x, candidates(probe, seed))


def candidates(probe: ProbeSpec, seed: int) -> Sequence[BaseEstimator]:
    """The settings to choose among. A tie goes to the first.

    The least regularised go first: they memorise best, so a tie never flatters selectivity.
    """
    named: dict[str, Sequence[BaseEstimator]] = {
        "logistic": [LogisticProbe(C) for C in (0.1, 0.01, 0.001)],
        "ridge": [RidgeProbe(alpha) for alpha in (1.0, 10.0, 100.0, 1e3, 1e4)],
        "mean-difference": [MeanDifferenceProbe()],
        "mlp": [MLPProbe(random_state=seed)],
    }
    if isinstance(probe, str):
        found = named.get(probe, [])
    else:
        found = probe if isinstance(probe, list | tuple) else [probe]
    if not (found and all(isinstance(one, BaseEstimator) and is_classifier(one) for one in found)):
        raise DataError(
            f"{probe!r} is not a probe. Give one of {list(named)}, a scikit-learn classifier, or "
            "a list of classifiers to choose among."
        )
    return found


class Task:
    """Labels, control labels and a split, which every layer and probe of a sweep shares."""

    def __init__(
        self, y: Any, n: int, types: Any, groups: Any, seed: int, controls: int, split: Any
    ) -> None:
        if not isinstance(controls, int | np.integer) or controls < 1:
            raise DataError(f"controls is {controls!r}. Ask for one control task or more.")
        self.y = as_labels(y, n)
        self.types = None if types is None else as_codes(types, "types", n)
        self.groups = as_codes(groups, "groups", n)
        if split is None:
            split = grouped_split(self.y, self.groups, seed=seed)
        self.split = checked_split(split, self.y, self.groups)
        self.train, self.validation, self.test = (self.split == part for part in PARTS)
        seeds = generator(seed, 2).integers(2**32, size=controls)
        self.controls = [control_task(self.y, self.types, seed=one) for one in seeds]

    def fit(self, x: Float[np.ndarray, "example width"], probes: Sequence[BaseEstimator]) -> Result:
        """Choose among the probes, then give each control task the chosen settings."""
        train, validation, test = x[self.train], x[self.validation], x[self.test]
        fitted = [clone(probe).fit(train, self.y[self.train]) for probe in probes]
        found = [np.mean(probe.predict(validation) == self.y[self.validation]) for probe in fitted]
        probe = fitted[np.argmax(found)]
        predicted = probe.predict(test)
        correct = predicted == self.y[self.test]

        def guesses(labels: np.ndarray) -> np.ndarray:
            if (labels == labels[0]).all():  # every type happened to draw the same label
                return labels[:1]
            return clone(probe).fit(train, labels).predict(test)

        control_correct = np.stack([guesses(y[self.train]) == y[self.test] for y in self.controls])
        commonest = pd.Series(self.y[self.train]).mode()[0]
        return Result(
            probe=probe,
            accuracy=float(correct.mean()),
            control_accuracy=float(control_correct.mean()),
            selectivity=float(correct.mean() - control_correct.mean()),
            validation_accuracy=float(max(found)),
            majority=float(np.mean(self.y[self.test] == commonest)),
            recurrence=self.recurrence,
            notes=self.notes,
            split=self.split,
            groups=self.groups[self.test],
            predicted=predicted,
            correct=correct,
            control_correct=control_correct,
        )

    @cached_property
    def recurrence(self) -> float:
        if self.types is None:
            return np.nan
        return float(np.isin(self.types[self.test], self.types[self.train]).mean())

    @cached_property
    def notes(self) -> tuple[str, ...]:
        notes = []
        if self.types is None:
            notes.append(
                "There are no types, so the control shuffles labels among examples. That is a "
                "weaker control: it cannot show that a probe memorises."
            )
        elif self.recurrence < 0.5:
            notes.append(
                f"Only {self.recurrence:.0%} of test examples have a type that occurs in "
                "training. The control is mostly guesswork, and selectivity is overstated."
            )
        if unseen := np.setdiff1d(self.y[self.test], self.y[self.train]).tolist():
            notes.append(
                f"{len(unseen)} of the test split's classes, such as {unseen[0]!r}, never occur "
                "in training. Their examples count as errors."
            )
        if (groups := len(np.unique(self.groups[self.test]))) < 20:
            notes.append(f"With under 20 test groups ({groups}), the intervals run too narrow.")
        return tuple(notes)
