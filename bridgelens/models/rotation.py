"""Moves stored keys to other positions, with each layer's own rotation."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Sequence
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor

from ..errors import BridgelensError

Keys = Float[Tensor, "rows key_head position d"]


class Rotation:
    """Learns how keys depend on position from the same tokens read at two offsets.

    A layer's keys either turn by the family's own rotary function or do not depend on position.
    If any layer does something else, keys cannot be moved.
    """

    def __init__(self, module: Any, keys: Sequence[Keys], offset: int, tolerance: float) -> None:
        decoder = module.get_decoder()
        rotary: Any = getattr(decoder, "rotary_emb", None)
        self._rotary = getattr(rotary, "original_component", rotary)
        self._apply: Any = getattr(
            sys.modules[type(decoder).__module__], "apply_rotary_pos_emb", None
        )
        self._layer_types: Any = getattr(module.config.get_text_config(), "layer_types", None)
        self._turns: list[bool] = []
        for layer, (start, moved) in enumerate(k.float().split(1) for k in keys):
            try:
                turned = (self._turn(layer, start, torch.tensor([[offset]])) - moved).norm()
            except (AttributeError, TypeError, ValueError, RuntimeError):
                turned = torch.tensor(torch.inf)
            still = (start - moved).norm()
            if min(turned, still) > tolerance * moved.norm():
                break
            self._turns.append(bool(turned < still))
        self.exact = len(self._turns) == len(keys)

    def require_movable(self) -> None:
        if not self.exact:
            raise BridgelensError(
                "This model's keys cannot be moved to other positions, since no rotation explains "
                "how they depend on position. Use place='overlay' with no offset, or "
                "place='before' with one source and a target that holds nothing yet."
            )

    def move(self, keys: Sequence[Keys], shift: Int[Tensor, " rows"]) -> tuple[Keys, ...]:
        self.require_movable()
        return self.turned(keys, shift[:, None])

    def turned(
        self, keys: Sequence[Keys], by: Int[Tensor, "rows position_or_1"]
    ) -> tuple[Keys, ...]:
        """With no rotary positions, as in GPT-2, keys have no rotation to put on or take off."""
        if self._rotary is None:
            return tuple(keys)
        if not self.exact:
            raise BridgelensError(
                "No rotation explains how this model's keys depend on position, so they cannot go "
                "through a transform. Link it to a model like itself, with none."
            )
        return tuple(
            self._turn(layer, k.float(), by).to(k.dtype) if self._turns[layer] else k
            for layer, k in enumerate(keys)
        )

    def _turn(self, layer: int, keys: Keys, by: Int[Tensor, "rows position_or_1"]) -> Keys:
        positions = torch.nn.functional.pad(by, (0, 1)).to(keys.device)
        typed = "layer_type" in inspect.signature(type(self._rotary).forward).parameters
        cos, sin = self._rotary(keys, positions, *[self._layer_types[layer]] if typed else [])
        cos, sin = cos.to(keys.device), sin.to(keys.device)  # A device map may have moved them.
        # Some families scale cos and sin. The keys carry that scale already.
        scale = cos[:, -1:]
        return self._apply(keys, keys, cos[:, :-1] / scale, sin[:, :-1] / scale)[1]
