"""Transforms for `Inject` and `Patch` that are data, so that graphs which use them can be saved."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn

from ..errors import BridgelensError
from .frozen import Value, held_tensor, whole


@dataclass(frozen=True, eq=False, repr=False)
class Normaliser(Value):
    """The message normaliser of "Mine or Yours?" (arXiv 2610.33020, Eq. 3).

    Centres a state on `mean`, clips each coordinate at five times its `scale`, and rescales the
    result to the root mean square `rms`.

    Args:
        mean: The mean state at the site that is read.
        scale: Its standard deviation, by coordinate.
        rms: The size of a state at the site that is written.

    Example:
        >>> states = fed.read("A", " Wednesday, Thursday, Friday", site)[site][0]
        >>> scale = bl.Normaliser.fit(states, states)
        >>> edge = bl.Inject("B", "A", read=site, write=site, transform=scale)
    """

    mean: Float[Tensor, " width"]
    scale: Float[Tensor, " width"]
    rms: float

    def __post_init__(self) -> None:
        for name, rank in (("mean", 1), ("scale", 1), ("rms", 0)):
            self._set(**{name: held_tensor(name, getattr(self, name), rank)})
        mean, scale = whole(self.mean), whole(self.scale)
        if mean.shape != scale.shape or scale.min() <= 0 or self.rms <= 0:
            raise BridgelensError(
                "A Normaliser needs a positive scale for each coordinate of mean, and a positive "
                "rms. Normaliser.fit computes all three."
            )

    @classmethod
    def fit(cls, outputs: Float[Tensor, "n width"], inputs: Float[Tensor, "m width"]) -> Normaliser:
        """Calibrates on states of agents that are not linked.

        Args:
            outputs: States at the site that is read.
            inputs: States at the site that is written.
        """
        outputs, inputs = (
            whole(held_tensor(name, states, 2)).detach().float()
            for name, states in (("outputs", outputs), ("inputs", inputs))
        )
        if len(outputs) < 2:
            raise BridgelensError("A Normaliser needs at least two states to fit a scale.")
        rms = float(_rms(inputs).quantile(0.5))
        return cls(outputs.mean(0), outputs.std(0).clamp(min=1e-6), rms)

    def __call__(self, state: Float[Tensor, "... width"]) -> Float[Tensor, "... width"]:
        """The message for each state.

        Args:
            state: Any number of states.
        """
        _require_width(self, state, len(self.mean))
        own = self._on(state.device)
        centred = (state.float() - own.mean).clamp(-5 * own.scale, 5 * own.scale)
        return own.rms * centred / _rms(centred).clamp(min=1e-3 * own.rms)


@dataclass(frozen=True, eq=False, repr=False)
class Linear(Value):
    """Multiplies a state by `matrix`: a rotation, a projection or a trained map.

    Args:
        matrix: From the width that is read to the width that is written.

    Example:
        >>> turn = bl.Linear(torch.eye(model.width).flip(0))
        >>> edge = bl.Inject("B", "A", read=site, write=site, transform=turn)
    """

    matrix: Float[Tensor, "read write"]

    def __post_init__(self) -> None:
        self._set(matrix=held_tensor("matrix", self.matrix, 2))

    def __call__(self, state: Float[Tensor, "... read"]) -> Float[Tensor, "... write"]:
        """`state @ matrix`.

        Args:
            state: Any number of states.
        """
        _require_width(self, state, len(self.matrix))
        return state.float() @ self._on(state.device).matrix


def _rms(x: Float[Tensor, "... width"]) -> Float[Tensor, "... 1"]:
    return x.square().mean(-1, keepdim=True).sqrt()


def _require_width(transform: Value, state: Tensor, width: int) -> None:
    if state.shape[-1] != width:
        raise BridgelensError(
            f"{transform} takes states of width {width}, not {state.shape[-1]}. "
            "Fit it at the site that it reads."
        )


def steps(transform: Any) -> tuple[Any, ...]:
    """An edge's `transform` is none, one, or several in order."""
    if transform is None:
        return ()
    return transform if isinstance(transform, tuple) else (transform,)


def run_transform(transform: Any, x: Tensor) -> Tensor:
    """A module gets its input on the device and in the dtype of its parameters."""
    for step in steps(transform):
        weight = next(step.parameters(), None) if isinstance(step, nn.Module) else None
        x = step(x.to(weight) if weight is not None and weight.is_floating_point() else x)
    return x


def move_fitted(step: Any, device: torch.device) -> None:
    """Takes a translator, mark or fuser to its target's device. `Graph.load` cannot know that."""
    if hasattr(step, "trained_for") and {x.device for x in step.state_dict().values()} != {device}:
        with torch.inference_mode(False):
            step.to(device)
