"""The probes' solvers. A sweep makes hundreds of fits, and scikit-learn's take too long."""

from __future__ import annotations

import math
from functools import cached_property

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from .inputs import DataError

MAX_EVALUATIONS = 2000
BATCH_SIZE = 256

Solution = tuple[Float[np.ndarray, "*label width"], Float[np.ndarray, " *label"]]


class Design:
    """Features with a column of ones, and what all linear fits to them have in common.

    Under an L2 penalty, weights lie in the span of the examples. So if there are far fewer
    examples than features, `x` has their coordinates in that span.
    """

    def __init__(self, features: Float[np.ndarray, "example width"]) -> None:
        self._axes = None
        if 2 * len(features) < features.shape[1]:
            factors = torch.linalg.qr(torch.from_numpy(features).T.double())
            self._axes, coordinates = (factor.numpy() for factor in factors)
            features = coordinates.T.astype(features.dtype)
        self.x = np.pad(features, [(0, 0), (0, 1)], constant_values=1)

    @cached_property
    def moments(self) -> Float[Tensor, "column column"]:
        """From a sample of the examples."""
        sample = torch.from_numpy(self.x)[:: max(1, len(self.x) // 4096)].double()
        return sample.T @ sample / len(sample)

    @cached_property
    def gram(self) -> tuple[Float[np.ndarray, "example n"], Float[np.ndarray, "n n"]]:
        """`x` in float64, and its product with itself."""
        x = self.x.astype(np.float64)
        return x, x.T @ x

    def solution(self, weights: Float[np.ndarray, "*label column"]) -> Solution:
        """Weights on the features themselves, and biases."""
        own, bias = weights[..., :-1], weights[..., -1]
        return own if self._axes is None else own @ self._axes.T, bias


def ridge(design: Design, targets: Float[np.ndarray, "example ..."], penalty: float) -> Solution:
    """The weights and biases that minimise summed squared error + penalty * |weights|²."""
    (x, gram), mean = design.gram, targets.mean(axis=0, dtype=np.float64)
    # A weaker penalty would let the weights fit the features' float32 rounding.
    penalties = np.diag([*[max(penalty, 1e-12 * len(x))] * (len(gram) - 1), 0])
    weights, bias = design.solution(np.linalg.solve(gram + penalties, x.T @ (targets - mean)).T)
    return weights, bias + mean


def logistic(design: Design, codes: Int[np.ndarray, " example"], penalty: float) -> Solution:
    """The weights and biases that minimise summed cross-entropy + penalty * |weights|² / 2."""
    # Under a weak penalty the loss is nearly flat far from its minimum. The tolerances must then
    # shrink with the penalty, to less than float32 can resolve.
    x = torch.from_numpy(design.x)
    x, fineness = (x, 1.0) if penalty >= 1 else (x.double(), penalty)
    targets = nn.functional.one_hot(torch.from_numpy(codes)).T.to(x).contiguous()
    penalties = x.new_full(x.shape[1:], penalty / len(x))
    penalties[-1] = 0

    # Activations are strongly correlated, which slows L-BFGS. So it works in coordinates where a
    # guess at the Hessian is the identity. The guess changes the speed, never the minimum.
    curvature = 0.03 * fineness**0.5 / len(targets) * design.moments
    root = torch.linalg.cholesky(curvature + torch.diag(penalties))
    basis = torch.linalg.solve_triangular(root, torch.eye(len(root)).to(root), upper=False).to(x)
    point = x.new_zeros(len(targets), x.shape[1])

    def loss() -> Tensor:
        weights = point @ basis
        log_probs = (weights @ x.T).log_softmax(dim=0)
        point.grad = ((log_probs.exp() - targets) @ x / len(x) + penalties * weights) @ basis.T
        cross_entropy = -(log_probs * targets).sum(dtype=torch.float64) / len(x)
        return cross_entropy + (penalties * weights.square()).sum(dtype=torch.float64) / 2

    optimiser = torch.optim.LBFGS(
        [point],
        max_iter=MAX_EVALUATIONS,
        max_eval=MAX_EVALUATIONS,
        tolerance_grad=1e-7 * fineness,
        tolerance_change=3e-7 * fineness,
        history_size=20,
        line_search_fn="strong_wolfe",
    )
    optimiser.step(loss)
    if optimiser.state[point]["func_evals"] >= MAX_EVALUATIONS:
        raise DataError(
            f"The logistic probe did not converge in {MAX_EVALUATIONS} steps. Give it a lower C, "
            "as in LogisticProbe(C=0.01), or use the ridge probe, which is solved exactly."
        )
    return design.solution((point @ basis).double().numpy())


@torch.inference_mode(False)
@torch.enable_grad()
def mlp(
    features: Float[np.ndarray, "example width"],
    codes: Int[np.ndarray, " example"],
    *,
    hidden: int,
    epochs: int | None,
    learning_rate: float,
    weight_decay: float,
    random_state: int,
) -> list[np.ndarray]:
    """The weights and biases of the hidden layer, then those of the output layer."""
    x, y = torch.from_numpy(features), torch.from_numpy(codes)
    generator = torch.Generator().manual_seed(random_state)
    parameters = []
    for fan_out, fan_in in [(hidden, x.shape[1]), (int(y.max()) + 1, hidden)]:
        weight = x.new_empty(fan_out, fan_in).uniform_(-1, 1, generator=generator) / fan_in**0.5
        parameters += [weight.requires_grad_(), x.new_zeros(fan_out, requires_grad=True)]

    batches = math.ceil(len(x) / BATCH_SIZE)
    epochs = epochs or max(10, math.ceil(500 / batches))
    optimiser = torch.optim.AdamW(parameters, learning_rate, weight_decay=weight_decay, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimiser, 1.0, 0.0, epochs * batches)
    for _ in range(epochs):
        for batch in torch.randperm(len(x), generator=generator).tensor_split(batches):
            states = nn.functional.linear(x.index_select(0, batch), *parameters[:2]).relu()
            logits = nn.functional.linear(states, *parameters[2:])
            optimiser.zero_grad()
            nn.functional.cross_entropy(logits, y[batch]).backward()
            optimiser.step()
            schedule.step()
    return [parameter.detach().double().numpy() for parameter in parameters]
