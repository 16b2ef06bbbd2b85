"""Training a probe beside its control tasks, and judging both on held-out groups."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
from jaxtyping import Bool
from sklearn.base import BaseEstimator, clone, is_classifier, is_regressor
from sklearn.dummy import DummyClassifier, DummyRegressor

from . import scores
from .detection import Detection, Thresholds, positive_scores
from .estimators import Features, LogisticProbe, MeanDifferenceProbe, MLPProbe, Probe, RidgeProbe
from .inputs import DataError, TaskName, as_codes, as_features, as_targets, positive_class
from .regression import RegressionProbe
from .results import RegressionResult, Result
from .sequences import Sequences
from .tasks import PARTS, check_split, control_task, generator, grouped_split
from .texts import near_copies
from .token_probes import AttentionProbe, RollingProbe, TokenProbe

ProbeSpec: TypeAlias = str | BaseEstimator | Sequence[BaseEstimator]
"""A probe's name, a scikit-learn classifier, or several to choose among."""


def train(
    x: Any,
    y: Any,
    *,
    types: Any = None,
    groups: Any = None,
    seed: int = 0,
    probe: ProbeSpec | None = None,
    controls: int = 5,
    split: Any = None,
    task: TaskName | None = None,
    positive: Any = None,
) -> Any:
    """Fit a probe and its control tasks, and judge both on held-out groups.

    It returns a `Result`, or for regression a `RegressionResult`.

    Args:
        x: Activations `[example, width]`. An attention or rolling probe needs `[token, width]` for
            each example.
        y: Each example's label.
        types: Each example's type, such as its word, which gets one random label in each
            control task. Without types, the labels are shuffled among the examples, which is
            a weaker control.
        groups: Each example's group, such as its sentence, which stays on one side of the
            split. By default each example is its own.
        seed: Seeds the split, the control tasks and the "mlp" probe.
        probe: "logistic" (the default), "ridge", "mean-difference", "mlp", "attention", "rolling",
            a scikit-learn classifier or a list of such classifiers. Its settings are chosen on the
            validation split, and serve the controls too.
        controls: The number of control tasks.
        split: Each example's part, "train", "validation" or "test", in place of
            `grouped_split(y, groups, seed=seed)`.
        task: "classification", which is the default, or "regression", whose probe is "ridge"
            or a scikit-learn regressor.
        positive: The class to detect, for AUROC and recall. Of two classes, it is by default the
            second in sorted order, such as 1, True or "yes".

    Example:
        >>> probes.train(x, y).accuracy
        1.0
    """
    x = features_for(choices := candidates(probe, seed, task), x)
    shared = Task(y, len(x), types, groups, seed, controls, split, task, positive=positive)
    return shared.fit(x, choices)


def features_for(probes: Sequence[BaseEstimator], x: Any, site: Any = None) -> Any:
    """The activations in the form that these probes read. An error names any `site`."""
    try:
        if isinstance(probes[0], TokenProbe):
            return Sequences.of(x)
        if isinstance(x, Sequences):
            raise DataError(
                'These activations keep every token, which only the "attention" and "rolling" '
                'probes read. For any other, pool them first, as in x.pooled("mean").'
            )
        return as_features(x)
    except DataError as error:
        raise error if site is None else DataError(f"At {site}: {error}") from None


def default_probe(task: TaskName | None) -> str:
    return "ridge" if task == "regression" else "logistic"


def candidates(
    probe: ProbeSpec | None, seed: int, task: TaskName | None
) -> Sequence[BaseEstimator]:
    """The settings to choose among. A tie goes to the first.

    The least regularised go first: they memorise best, so a tie never flatters selectivity.
    """
    named: dict[str, Sequence[BaseEstimator]] = {
        "logistic": [LogisticProbe(C) for C in (0.1, 0.01, 0.001)],
        "ridge": [RidgeProbe(alpha) for alpha in (1.0, 10.0, 100.0, 1e3, 1e4)],
        "mean-difference": [MeanDifferenceProbe()],
        "mlp": [MLPProbe(random_state=seed)],
        "attention": [AttentionProbe(weight_decay=decay, random_state=seed) for decay in (1, 10)],
        "rolling": [RollingProbe(window, random_state=seed) for window in (1, 4, 16)],
    }
    kind, is_kind = "classifier", is_classifier
    if task == "regression":
        kind, is_kind = "regressor", is_regressor
        named = {"ridge": [RegressionProbe(10.0**power) for power in range(-1, 7)]}
    probe = default_probe(task) if probe is None else probe
    if isinstance(probe, str):
        found = named.get(probe, [])
    else:
        found = probe if isinstance(probe, list | tuple) else [probe]
    if not (found and all(isinstance(one, BaseEstimator) and is_kind(one) for one in found)):
        raise DataError(
            f"{probe!r} is not a probe. Give one of {list(named)}, a scikit-learn {kind}, or "
            f"a list of {kind}s to choose among."
        )
    return found


class Task:
    """Labels, control labels and a split, which every layer and probe of a sweep shares."""

    def __init__(
        self,
        y: Any,
        n: int,
        types: Any,
        groups: Any,
        seed: int,
        controls: int,
        split: Any,
        task: TaskName | None = None,
        texts: Sequence[str] | None = None,
        positive: Any = None,
    ) -> None:
        if not isinstance(controls, int | np.integer) or controls < 1:
            raise DataError(f"controls is {controls!r}. Ask for one control task or more.")
        self.is_regression, self._is_stated, self._texts = task == "regression", bool(task), texts
        task = task or "classification"
        self.y = as_targets(y, n, task)
        self.types = None if types is None else as_codes(types, "types", n)
        self.groups = as_codes(groups, "groups", n)
        if split is None:
            split = grouped_split(self.y, self.groups, seed=seed, task=task)
        self.split = check_split(split, self.y, self.groups)
        self.train, self.validation, self.test = (self.split == part for part in PARTS)
        seeds = generator(seed, 2).integers(2**32, size=controls)
        self.controls = [control_task(self.y, self.types, seed=one, task=task) for one in seeds]
        if self.is_regression and positive is not None:
            raise DataError("A regression has no class to detect. Leave `positive` out.")
        classes, self._is_named = np.unique(self.y[self.train]), positive is not None
        self.positive = None if self.is_regression else positive_class(classes, positive)

    def score(self, predicted: np.ndarray, part: Bool[np.ndarray, " example"]) -> float:
        """Accuracy or R² on a part of the split."""
        true = self.y[part]
        return (
            scores.r2(true, predicted) if self.is_regression else float(np.mean(predicted == true))
        )

    def choose_probe(
        self, x: Features, probes: Sequence[BaseEstimator], shared: list[Any] | None = None
    ) -> tuple[Any, float]:
        """The fitted probe that does best on validation, and its score there."""
        train, validation = x[self.train], x[self.validation]
        shared = [] if shared is None else shared
        fitted = [self._fit_one(probe, train, self.y, shared) for probe in probes]
        found = [self.score(probe.predict(validation), self.validation) for probe in fitted]
        return fitted[np.argmax(found)], max(found)

    def _fit_one(self, probe: BaseEstimator, x: Features, y: np.ndarray, shared: list[Any]) -> Any:
        """`x` has the training split alone. `shared` holds work that all fits to it can reuse."""
        if len({*(y := y[self.train])}) == 1:  # Every type may happen to draw the same label.
            probe = DummyRegressor() if self.is_regression else DummyClassifier()
        positive = self.positive if self.positive is not None and self.positive in y else None
        fitted = clone(probe)
        fitted._shared = shared
        if isinstance(probe, Probe):
            fitted.fit(x, y, positive)
        else:
            fitted.fit(x, y)
            fitted.positive_ = positive
        del fitted._shared
        return fitted

    def detection(self, probe: Any, x: Features, y: np.ndarray) -> Detection | None:
        """A fitted probe's scores for the positive class, if there is one."""
        if self.positive is None:
            return None
        test, validation = (
            (y[part] == self.positive, positive_scores(probe, x[part], self.positive))
            for part in (self.test, self.validation)
        )
        return Detection(*test, *validation, hasattr(probe, "predict_proba"))

    def fit(self, x: Features, probes: Sequence[BaseEstimator], controlled: bool = True) -> Any:
        """Choose among the probes, then give each control task the chosen settings.

        Without `controlled`, the real task stands in for the control tasks, whose figures then mean
        nothing.
        """
        probe, validation = self.choose_probe(x, probes, shared_work := list[Any]())
        train, test = x[self.train], x[self.test]
        predicted, controls = probe.predict(test), [(probe, self.y)]
        if controlled:
            controls = [(self._fit_one(probe, train, y, shared_work), y) for y in self.controls]
        probe.site_, probe.pool_, probe.thresholds_ = getattr(x, "site", None), None, Thresholds()
        control_true = np.stack([y[self.test] for _, y in controls])
        control_predicted = np.stack([fitted.predict(test) for fitted, _ in controls])
        true, score = self.y[self.test], self.score(predicted, self.test)
        shared: dict[str, Any] = {
            "probe": probe,
            "recurrence": self.recurrence,
            "notes": self.notes,
            "split": self.split,
            "groups": self.groups[self.test],
            "predicted": predicted,
        }
        if self.is_regression:
            control = float(np.mean(list(map(scores.r2, control_true, control_predicted))))
            return RegressionResult(
                r2=score,
                control_r2=control,
                selectivity=float(scores.r2_lead(score, control)),
                validation_r2=validation,
                true=true,
                control_true=control_true,
                control_predicted=control_predicted,
                **shared,
            )
        control_correct = control_predicted == control_true
        detections = [self.detection(one, x, y) for one, y in [(probe, self.y), *controls]]
        probe.thresholds_ = detections[0].thresholds if detections[0] else Thresholds()
        return Result(
            accuracy=score,
            control_accuracy=float(control_correct.mean()),
            selectivity=score - float(control_correct.mean()),
            validation_accuracy=validation,
            majority=float(np.mean(true == pd.Series(self.y[self.train]).mode()[0])),
            correct=predicted == true,
            control_correct=control_correct,
            positive=self.positive,
            _detections=detections,
            **shared,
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
        if self._texts is not None:
            texts = np.array(self._texts, dtype=object)
            if near := np.sum(near_copies(texts[self.test], texts[self.train]) >= 0):
                notes.append(
                    f"{near} of the {self.test.sum()} test examples come from a near-copy of a "
                    "training text. Give such texts one group."
                )
        if not self._is_stated and self.y.dtype.kind in "iuf" and len(np.unique(self.y)) > 2:
            notes.append(
                'The labels are numbers, and were taken as classes. task="regression" reads them '
                "as amounts."
            )
        unseen = np.setdiff1d(self.y[self.test], self.y[self.train]).tolist()
        if unseen and not self.is_regression:
            notes.append(
                f"{len(unseen)} of the test split's classes, such as {unseen[0]!r}, never occur "
                "in training. Their examples count as errors."
            )
        if self.positive is not None and not self._is_named and self.y.dtype.kind == "U":
            notes.append(
                f"Recall and false positives take {self.positive!r} as the class to detect. To "
                "detect the other one, name it as `positive` (on the command line, --positive)."
            )
        if (groups := len(np.unique(self.groups[self.test]))) < 20:
            notes.append(f"With under 20 test groups ({groups}), the intervals are rough.")
        return tuple(notes)
