"""The probe that reads a number."""

from __future__ import annotations

from typing import Any, Self

import numpy as np
import torch
from jaxtyping import Float
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from . import solvers
from .estimators import fit_linear, require_positive, validate
from .inputs import DataError


class RegressionProbe(RegressorMixin, BaseEstimator):
    """Ridge regression on standardised activations, with weights in the model's own coordinates.

    Args:
        alpha: The L2 penalty. Larger is more regularised.

    Example:
        >>> probes.RegressionProbe().fit(x, x[:, 1]).score(x, x[:, 1]) > 0.99
        True
    """

    coef_: Float[np.ndarray, " width"]
    intercept_: Float[np.ndarray, ""]

    def __init__(self, alpha: float = 1.0) -> None:
        self.alpha = alpha

    def fit(self, X: Any, y: Any) -> Self:
        """Fit the probe, and return it.

        Args:
            X: Activations `[example, width]`.
            y: Each example's number.
        """
        require_positive(self, "alpha")
        x, y = validate(self, X, y, dtype=[np.float32, np.float64], y_numeric=True)
        self.coef_, self.intercept_ = fit_linear(self, solvers.ridge, x, y, self.alpha)
        return self

    def predict(self, X: Any) -> Float[np.ndarray, " example"]:
        """The number for each example.

        Args:
            X: Activations `[example, width]`.
        """
        check_is_fitted(self)
        return validate(self, X, reset=False, dtype=np.float64) @ self.coef_ + self.intercept_

    @property
    def subspace(self) -> Float[Tensor, "1 width"]:
        """The unit row along which the number rises, for `Patch(subspace=...)` or `Steer`."""
        check_is_fitted(self)
        if not self.coef_.any():
            raise DataError("The probe has no direction. Probe a later layer or position.")
        return torch.nn.functional.normalize(torch.tensor(self.coef_)[None]).float()
