"""The probes: scikit-learn classifiers whose weights are in the model's own coordinates."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from typing import Any, Self

import numpy as np
import scipy.linalg
import scipy.special
import torch
from jaxtyping import Float, Int
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data
from torch import Tensor

from bridgelens import BridgelensError

from . import solvers
from .detection import positive_scores
from .inputs import DataError, as_array, positive_class

# A feature that varies by less than this, beside the size of a typical one, holds only float32
# rounding. Rounding depends on a row's batch and length, so scaling it up would leak both.
ROUNDING = 1e-5

Features = Float[np.ndarray, "example width"]
Codes = Int[np.ndarray, " example"]


def validate(probe: BaseEstimator, *data: Any, **options: Any) -> Any:
    try:
        return validate_data(probe, *map(as_array, data), **options)
    except ValueError as error:
        raise DataError(str(error)) from None


def require_positive(probe: BaseEstimator, *names: str) -> None:
    for name in names:
        if not 0 < (value := getattr(probe, name)) < math.inf:
            raise DataError(f"{name} is {value}. Give a finite number above 0.")


def fit_linear(
    probe: BaseEstimator, solver: Any, x: Features, y: np.ndarray, penalty: float
) -> solvers.Solution:
    """Weights and biases in the model's coordinates, from a fit on standardised activations."""
    # A caller that fits many probes to the same activations gives them one list to share.
    if not (shared := vars(probe).get("_shared", [])):
        shared += [scaler := Scaler(x), solvers.Design(scaler(x))]
    scaler, design = shared
    return scaler.undo(*solver(design, y, penalty))


class Probe(ClassifierMixin, BaseEstimator, ABC):
    """A classifier of activations. Tensors of any dtype and device serve as arrays.

    A fitted probe ends in the linear map `coef_`, `intercept_`, with one row for each of
    `classes_`, or a single row that favours the second of two.
    """

    coef_: Float[np.ndarray, "score width"]
    intercept_: Float[np.ndarray, " score"]

    def fit(self, X: Any, y: Any, positive: Any = None) -> Self:
        """Fit the probe, and return it.

        Args:
            X: Activations `[example, width]`.
            y: Each example's label, of two or more classes.
            positive: The class to detect, which is kept as `positive_`. Of two classes, it is by
                default the second in sorted order.
        """
        x, y = self._check_data(X, y)
        self.classes_, codes = np.unique(y, return_inverse=True)
        if len(self.classes_) < 2:
            raise DataError("There is only one class. A probe needs examples of two or more.")
        self.positive_ = positive_class(self.classes_, positive)
        self._fit(x, codes)
        if len(self.classes_) == 2:
            self._keep_difference()
        return self

    def decision_function(self, X: Any) -> Float[np.ndarray, "example ..."]:
        """Each class's score, or with two classes the second's lead.

        Args:
            X: Activations `[example, width]`.
        """
        check_is_fitted(self)
        scores = self._all_scores(X)
        return scores[:, 1] - scores[:, 0] if len(self.classes_) == 2 else scores

    def positive_score(self, X: Any) -> Float[np.ndarray, " example"]:
        """The score of the class `positive_` against the rest, which is what a monitor gives.

        Args:
            X: Activations `[example, width]`.
        """
        check_is_fitted(self)
        if self.positive_ is None:
            raise DataError("This probe has no class to detect. Train it with `positive`.")
        return positive_scores(self, X, self.positive_)

    def predict(self, X: Any) -> np.ndarray:
        """The label of each example.

        Args:
            X: Activations `[example, width]`.
        """
        check_is_fitted(self)
        best = self._all_scores(X).argmax(axis=1)
        return self.classes_[best]

    def _check_data(self, X: Any, y: Any) -> tuple[Any, np.ndarray]:
        x, y = validate(self, X, y, dtype=[np.float32, np.float64])
        try:
            check_classification_targets(y)
        except ValueError as error:
            raise DataError(str(error)) from None
        return x, y

    def _keep_difference(self) -> None:
        self.coef_, self.intercept_ = np.diff(self.coef_, axis=0), np.diff(self.intercept_)

    def _all_scores(self, X: Any) -> Float[np.ndarray, "example label"]:
        x = validate(self, X, reset=False, dtype=np.float64)
        scores = self._features(x) @ self.coef_.T + self.intercept_
        return scores if len(self.classes_) > 2 else np.hstack([-scores / 2, scores / 2])

    def _features(self, x: Features) -> Features:
        return x

    @abstractmethod
    def _fit(self, x: Features, codes: Codes) -> None:
        """Set `coef_` and `intercept_`, with a row for every class."""


class SoftmaxProbe(Probe):
    """A probe whose scores are logits."""

    def predict_proba(self, X: Any) -> Float[np.ndarray, "example label"]:
        """The probability of each of `classes_`.

        Args:
            X: Activations `[example, width]`.
        """
        check_is_fitted(self)
        return scipy.special.softmax(self._all_scores(X), axis=1)


class LinearProbe(Probe):
    """A probe that reads a subspace of the activations."""

    @property
    def subspace(self) -> Float[Tensor, "rank width"]:
        """Orthonormal rows that span all that the probe reads, for `Patch(subspace=...)`.

        With two classes it is one row, which points toward the second.
        """
        weights = self._contrasts()
        # The rows sum to zero, so one is redundant.
        basis = scipy.linalg.orth(weights[1:].T, rcond=1e-6).T
        basis *= np.where(basis @ weights[-1] < 0, -1, 1)[:, None]
        return torch.tensor(basis, dtype=torch.float32).contiguous()

    def direction(self, label: Any) -> Float[Tensor, " width"]:
        """The unit vector that most raises `label` above the classes' average, for `Steer`.

        Args:
            label: One of `classes_`.
        """
        weights, classes = self._contrasts(), self.classes_.tolist()
        if label not in classes:
            raise BridgelensError(f"The probe has no class {label!r}. Choose from {classes}.")
        vector = torch.tensor(weights[classes.index(label)])
        return torch.nn.functional.normalize(vector, dim=0).float()

    def _contrasts(self) -> Float[np.ndarray, "label width"]:
        """Weights less their mean over the classes, which no prediction depends on."""
        check_is_fitted(self)
        weights = self.coef_ if len(self.coef_) > 1 else np.vstack([-self.coef_, self.coef_])
        if not weights.any():
            raise BridgelensError(
                "The probe has no direction, since the classes' activations do not differ. "
                "Probe a later layer or position."
            )
        return weights - weights.mean(axis=0)


class LogisticProbe(LinearProbe, SoftmaxProbe):
    """Multinomial logistic regression on standardised activations.

    Args:
        C: The inverse of the L2 penalty, as in scikit-learn. Smaller is more regularised.

    Example:
        >>> probes.LogisticProbe().fit(x, y).predict(x[:4])
        array([0, 1, 0, 1])
    """

    def __init__(self, C: float = 0.1) -> None:
        self.C = C

    def _fit(self, x: Features, codes: Codes) -> None:
        require_positive(self, "C")
        # Two softmax rows of ±w/2 bear half the penalty of scikit-learn's one row w.
        penalty = (2 if len(self.classes_) == 2 else 1) / self.C
        self.coef_, self.intercept_ = fit_linear(self, solvers.logistic, x, codes, penalty)


class RidgeProbe(LinearProbe):
    """Ridge regression from standardised activations to targets of ±1: fast, in closed form.

    Args:
        alpha: The L2 penalty. Larger is more regularised.

    Example:
        >>> probes.RidgeProbe().fit(x, y).predict(x[:4])
        array([0, 1, 0, 1])
    """

    def __init__(self, alpha: float = 100.0) -> None:
        self.alpha = alpha

    def _fit(self, x: Features, codes: Codes) -> None:
        require_positive(self, "alpha")
        targets = 2 * np.eye(len(self.classes_))[codes] - 1
        if len(self.classes_) == 2:
            targets /= 2  # the two rows' difference is what is kept
        self.coef_, self.intercept_ = fit_linear(self, solvers.ridge, x, targets, self.alpha)


class MeanDifferenceProbe(LinearProbe):
    """The nearest class mean, unscaled. With two classes `coef_` is the means' difference.

    Example:
        >>> int(probes.MeanDifferenceProbe().fit(x, y).direction(1).argmax())
        0
    """

    def _fit(self, x: Features, codes: Codes) -> None:
        scaler = Scaler(x)
        means = [x[codes == code].mean(axis=0, dtype=np.float64) for code in np.unique(codes)]
        self.coef_ = (np.stack(means) - scaler.mean) * (scaler.gain > 0)
        self.intercept_ = -self.coef_ @ scaler.mean - np.square(self.coef_).sum(axis=1) / 2


class MLPProbe(SoftmaxProbe):
    """One hidden ReLU layer on standardised activations, trained by AdamW.

    It never stops early, so that a control task gets the same training as the real one.

    Args:
        hidden: The number of hidden units.
        epochs: Passes over the examples. By default 10, or as many as make 500 steps.
        learning_rate: AdamW's first step size, which falls linearly to 0.
        weight_decay: AdamW's weight decay.
        random_state: Seeds the first weights and the order of the examples.

    Example:
        >>> probes.MLPProbe(hidden=16).fit(x, y).predict(x[:4])
        array([0, 1, 0, 1])
    """

    def __init__(
        self,
        hidden: int = 256,
        *,
        epochs: int | None = None,
        learning_rate: float = 3e-3,
        weight_decay: float = 0.0,
        random_state: int = 0,
    ) -> None:
        self.hidden = hidden
        self.epochs = epochs
        self.learning_rate = learning_rate
        self.weight_decay = weight_decay
        self.random_state = random_state

    def _fit(self, x: Features, codes: Codes) -> None:
        require_positive(self, "hidden", "learning_rate")
        if self.epochs is not None:
            require_positive(self, "epochs")
        if self.weight_decay != 0:
            require_positive(self, "weight_decay")
        scaler = Scaler(x)
        weight, bias, self.coef_, self.intercept_ = solvers.mlp(
            scaler(x), codes, **self.get_params()
        )
        self.hidden_coef_, self.hidden_intercept_ = scaler.undo(weight, bias)

    def _features(self, x: Features) -> Features:
        return np.maximum(x @ self.hidden_coef_.T + self.hidden_intercept_, 0)


class Scaler:
    """Standardises activations, and takes weights fitted on the result back to the model's."""

    def __init__(self, x: Features) -> None:
        self.mean = x.mean(axis=0, dtype=np.float64)
        centred = x - self.mean.astype(x.dtype)
        variance = np.square(centred, out=centred).mean(axis=0, dtype=np.float64)
        varies = variance > ROUNDING**2 * np.median(variance + self.mean**2)
        self.gain = np.divide(1, np.sqrt(variance), out=np.zeros_like(variance), where=varies)

    def __call__(self, x: Features) -> Features:
        centred = x - self.mean.astype(x.dtype)
        centred *= self.gain.astype(x.dtype)
        return centred.astype(np.float32, copy=False)

    def undo(self, weight: np.ndarray, bias: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        weight = weight * self.gain
        return weight, bias - weight @ self.mean
