"""Probes that read every token of an example, so that one telling token is not averaged away."""

from __future__ import annotations

import math
from abc import abstractmethod
from typing import Any

import numpy as np
import torch
from jaxtyping import Bool, Float
from torch import Tensor
from torch.nn.functional import avg_pool1d, cross_entropy, pad

from .estimators import Codes, Scaler, SoftmaxProbe, require_positive
from .inputs import DataError, as_labels
from .sequences import Sequences

Projected = Float[Tensor, "example token column"]
Real = Bool[Tensor, "example token"]
_BATCH, _STEPS, _SAMPLE = 32, 400, 256


class TokenProbe(SoftmaxProbe):
    """It maps each token linearly to a few numbers, and pools those into the example's scores.

    Of two classes it scores the positive one alone, against a constant. Of more, it scores each.
    """

    epochs: int | None
    weight_decay: float
    random_state: int
    _queries = 0
    """How many of the rows of `coef_`, from the first, choose tokens and score no class."""

    @abstractmethod
    def _pool(self, projected: Projected, real: Real, softness: float) -> Tensor:
        """Each example's scores. A `softness` above 0 lets all tokens have a gradient."""

    def _check_data(self, X: Any, y: Any) -> tuple[Any, np.ndarray]:
        x = Sequences.of(X)
        self.n_features_in_ = x.width
        return x, as_labels(y, len(x), is_part=True)

    @torch.inference_mode(False)
    @torch.enable_grad()
    def _fit(self, x: Any, codes: Codes) -> None:
        require_positive(
            self, *(name for name in ("epochs", "window") if vars(self).get(name) is not None)
        )
        rng, count = np.random.default_rng(self.random_state), len(self.classes_)
        scaler = Scaler(next(x[rng.permutation(len(x))[:_SAMPLE]].parts()).tokens().cpu().numpy())
        mean, gain = (
            torch.tensor(part).float().to(x.device) for part in (scaler.mean, scaler.gain)
        )
        scored = 1 if count == 2 else count
        weight = mean.new_zeros(self._queries + scored, x.width).requires_grad_()
        bias = mean.new_zeros(scored).requires_grad_()

        batches = math.ceil(len(x) / _BATCH)
        epochs = self.epochs or max(3, math.ceil(_STEPS / batches))
        decayed = {"params": [weight], "lr": 0.1 / x.width**0.5, "weight_decay": self.weight_decay}
        optimiser = torch.optim.AdamW([decayed, {"params": [bias], "lr": 0.05, "weight_decay": 0}])
        schedule = torch.optim.lr_scheduler.LinearLR(optimiser, 1.0, 0.0, epochs * batches)
        orders = (np.array_split(rng.permutation(len(x)), batches) for _ in range(epochs))
        for step, batch in enumerate(batch for order in orders for batch in order):
            softness, done = max(0.0, 1 - 2 * step / (epochs * batches)), 0
            optimiser.zero_grad()
            for part in x[batch].parts():
                projected = part.tokens().sub_(mean) @ (weight * gain).T
                scores = self._scores(projected, part.lengths, bias, softness)
                wanted = torch.from_numpy(codes[batch[done : (done := done + len(part))]])
                loss = cross_entropy(scores, wanted.to(scores.device), reduction="sum")
                (loss / len(batch)).backward()
            optimiser.step()
            schedule.step()
        if not weight.isfinite().all():
            raise DataError("The activations hold NaN or infinity. Load the model in float32.")
        self.coef_, self.intercept_, self.mean_ = (
            part.detach().cpu().numpy() for part in (weight * gain, bias, mean)
        )

    def _project(self, tokens: Float[Tensor, "token width"]) -> Float[Tensor, "token column"]:
        mean, weight = (torch.tensor(part).to(tokens) for part in (self.mean_, self.coef_))
        return (tokens - mean) @ weight.T

    def _scores(
        self, projected: Tensor, lengths: np.ndarray, bias: Any, softness: float = 0.0
    ) -> Float[Tensor, "example label"]:
        """From the projections of all the examples' tokens, one example after another."""
        steps = np.arange(lengths.max())
        at = np.minimum((lengths.cumsum() - lengths)[:, None] + steps, len(projected) - 1)
        real, which = (
            torch.from_numpy(a).to(projected.device) for a in (steps < lengths[:, None], at)
        )
        scores = self._pool(projected[which], real, softness) + torch.as_tensor(bias).to(projected)
        if len(self.classes_) > 2:
            return scores
        return pad(scores, (1, 0) if self.positive_ == self.classes_[1] else (0, 1))

    def _all_scores(self, X: Any) -> Float[np.ndarray, "example label"]:
        if (x := Sequences.of(X)).width != self.n_features_in_:
            raise DataError(f"The probe reads a width of {self.n_features_in_}, not {x.width}.")
        found = x._apply(lambda some, n: self._scores(self._project(some), n, self.intercept_))
        if not np.isfinite(found).all():
            raise DataError("The activations hold NaN or infinity. Load the model in float32.")
        return found.astype(np.float64)

    def _keep_difference(self) -> None:
        """It was fitted with one row for two classes."""


class AttentionProbe(TokenProbe):
    """Averages the tokens' scores with weights from a learned softmax (McKenzie et al., 2025).

    Args:
        epochs: Passes over the examples. By default 3, or as many as make 400 steps.
        weight_decay: AdamW's weight decay.
        random_state: Seeds the order of the examples.

    Example:
        >>> tokens = np.stack([x, np.zeros_like(x)], axis=1)  # Two tokens for each example.
        >>> probes.AttentionProbe().fit(tokens, y).predict(tokens[:4])
        array([0, 1, 0, 1])
    """

    _queries = 1

    def __init__(
        self, *, epochs: int | None = None, weight_decay: float = 1.0, random_state: int = 0
    ) -> None:
        self.epochs = epochs
        self.weight_decay = weight_decay
        self.random_state = random_state

    def _pool(self, projected: Projected, real: Real, softness: float) -> Tensor:
        weights = projected[..., 0].masked_fill(~real, -torch.inf).softmax(dim=1)
        return (weights[..., None] * projected[..., 1:]).sum(dim=1)


class RollingProbe(TokenProbe):
    """Takes the highest mean of the tokens' scores over any window (Kramár et al., 2026).

    The first windows are filled up with average tokens. So with two classes, the score of a text's
    beginning is never above that of the whole text.

    Args:
        window: How many tokens are averaged.
        epochs: Passes over the examples. By default 3, or as many as make 400 steps.
        weight_decay: AdamW's weight decay.
        random_state: Seeds the order of the examples.

    Example:
        >>> tokens = np.stack([x, np.zeros_like(x)], axis=1)  # Two tokens for each example.
        >>> probes.RollingProbe(window=2).fit(tokens, y).predict(tokens[:4])
        array([0, 1, 0, 1])
    """

    def __init__(
        self,
        window: int = 4,
        *,
        epochs: int | None = None,
        weight_decay: float = 1.0,
        random_state: int = 0,
    ) -> None:
        self.window = window
        self.epochs = epochs
        self.weight_decay = weight_decay
        self.random_state = random_state

    def _pool(self, projected: Projected, real: Real, softness: float) -> Tensor:
        means = avg_pool1d(pad(projected.mT, (self.window - 1, 0)), self.window, stride=1)
        means = means.masked_fill(~real[:, None], -torch.inf)
        if not softness:
            return means.amax(dim=-1)
        return softness * ((means / softness).logsumexp(dim=-1) - real.sum(1, keepdim=True).log())
