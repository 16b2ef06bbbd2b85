"""Moves stored keys to other positions, with each layer's own rotation."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor

from ..errors import BridgelensError

Keys = Float[Tensor, "rows key_head position d"]


@dataclass(frozen=True)
class _Turn:
    """One way in which rotary embeddings are laid out.

    Attributes:
        frequencies: The angle by which each pair of dimensions turns from a position to the next.
        is_interleaved: Whether a pair is two neighbours, or has one member in each half.
        is_last: Whether the dimensions that turn are a key's last ones, or its first.
    """

    frequencies: Float[Tensor, " pair"]
    is_interleaved: bool
    is_last: bool

    def __call__(self, keys: Keys, by: Int[Tensor, "rows position_or_1"]) -> Keys:
        angles = by.to(keys.device)[:, None, :, None] * self.frequencies.to(keys.device)
        cos, sin, count = angles.cos(), angles.sin(), 2 * len(self.frequencies)
        start = keys.shape[-1] - count if self.is_last else 0
        before, turning, after = keys.tensor_split([start, start + count], dim=-1)
        axis, pairs = (-1, (-1, 2)) if self.is_interleaved else (-2, (2, -1))
        x, y = turning.unflatten(-1, pairs).unbind(axis)
        turned = torch.stack([x * cos - y * sin, y * cos + x * sin], dim=axis).flatten(-2)
        return torch.cat([before, turned, after], dim=-1)


class Rotation:
    """Learns how keys depend on position, from the same tokens read at two offsets.

    A layer's keys either turn by one of the model's tables of frequencies or do not depend on
    position. If any layer does something else, keys cannot be moved.
    """

    def __init__(self, module: Any, keys: Sequence[Keys], offset: int, tolerance: float) -> None:
        buffers = module.get_decoder().named_buffers()
        found = (
            x for name, x in buffers if name.endswith("inv_freq") and "original_inv" not in name
        )
        tables = {tuple(x.tolist()): x.float() for x in found}.values()
        ways = product(tables, (1, -1), (False, True), (False, True))
        turns = [_Turn(sign * table, *layout) for table, sign, *layout in ways]
        self._is_rotary, self.exact, by = bool(turns), True, torch.tensor([[offset]])
        self._turns: list[_Turn | None] = []
        for start, moved in (k.float().split(1) for k in keys):
            ways_here = [None, *(t for t in turns if 2 * len(t.frequencies) <= start.shape[-1])]
            errors = torch.stack(
                [((t(start, by) if t else start) - moved).norm() for t in ways_here]
            )
            self._turns.append(ways_here[int(errors.argmin())])
            self.exact &= bool(errors.min() <= tolerance * moved.norm())

    def require_movable(self) -> None:
        if not self.exact:
            raise BridgelensError(
                "This model's keys cannot be moved to other positions, since no rotation explains "
                "how they depend on position. Use place='overlay' with no offset, or "
                "place='before' with one source and a target that holds nothing yet."
            )

    def move(self, keys: Sequence[Keys], shift: Int[Tensor, " rows"]) -> tuple[Keys, ...]:
        self.require_movable()
        return self.rotate(keys, shift[:, None])

    def rotate(
        self, keys: Sequence[Keys], by: Int[Tensor, "rows position_or_1"]
    ) -> tuple[Keys, ...]:
        """With no rotary positions, as in GPT-2, keys have no rotation to put on or take off."""
        if not self._is_rotary:
            return tuple(keys)
        if not self.exact:
            raise BridgelensError(
                "No rotation explains how this model's keys depend on position, so they cannot go "
                "through a transform. Link it to a model like itself, with none."
            )
        return tuple(self.rotate_layer(layer, k, by) for layer, k in enumerate(keys))

    @property
    def can_turn(self) -> bool:
        return self.exact or not self._is_rotary

    def rotate_layer(self, layer: int, keys: Keys, by: Int[Tensor, "rows position_or_1"]) -> Keys:
        turn = self._turns[layer]
        return turn(keys.float(), by).to(keys.dtype) if turn else keys
