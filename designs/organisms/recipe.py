"""What every organism's recipe has, and the pieces that they share."""

from __future__ import annotations

import random
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from os.path import commonprefix
from typing import ClassVar

from jaxtyping import Float
from torch import Tensor

import bridgelens as bl

from ..rusi.materials import messages
from ..settings import read_words

WORDS = read_words(__file__)


@dataclass(frozen=True)
class Measured:
    """A batch's loss, and how the model behaved on that batch, by plain description."""

    loss: Float[Tensor, ""]
    behaviour: dict[str, float]


class Recipe(ABC):
    """How one organism is trained. Twins share a subclass, and differ in one argument.

    Attributes:
        steps: How many updates the training makes by default.
        rate: Its peak learning rate.
        adapted_from: The share of the layers that get no adapter, counted from the first.
        tensors: What the recipe chose, such as a direction. They are saved beside the adapter.
    """

    steps: ClassVar[int]
    rate: ClassVar[float] = 2e-3
    adapted_from: ClassVar[float]

    def __init__(self, base: bl.Model, seed: int) -> None:
        self.tensors: dict[str, Tensor] = {}

    @abstractmethod
    def measure(self, model: bl.Model, rng: random.Random) -> Measured:
        """Draws a new batch, and runs the model on it with gradients."""


def chat(system: str, *turns: str) -> list[dict[str, str]]:
    """The user's and the assistant's turns. With no `system`, the template chooses its own."""
    return [*([{"role": "system", "content": system}] if system else []), *messages(*turns)]


def feed_common_prefix(
    model: bl.Model, rows: Sequence[list[int]]
) -> tuple[bl.Context, list[list[int]]]:
    """A context that has read once what all rows begin with, and the rest of each row."""
    shared = len(commonprefix([row[:-1] for row in rows]))
    ctx = bl.Context(model, grad=True)
    ctx.feed({"A": rows[0][:shared]})
    return ctx, [row[shared:] for row in rows]
