"""Attention's projections, taken apart by head."""

from __future__ import annotations

from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D


def affine(
    module: Any, like: Float[Tensor, "... read"]
) -> tuple[Float[Tensor, "read write"], Float[Tensor, " write"]]:
    """A projection's matrix and bias. They are measured if it is adapted or offloaded."""
    if type(module) in (nn.Linear, Conv1D) and type(module.weight) is nn.Parameter:
        matrix = module.weight if type(module) is Conv1D else module.weight.T
        if not matrix.is_meta:
            return matrix, matrix.new_zeros(matrix.shape[1]) if module.bias is None else module.bias
    width = like.shape[-1]
    found = module.forward(torch.eye(width + 1, width, dtype=like.dtype, device=like.device))
    return found[:-1] - found[-1], found[-1]


def head_results(
    projection: nn.Module, z: Float[Tensor, "... heads_by_d"], heads: int
) -> Float[Tensor, "token head width"]:
    """What each head adds to the output projection's bias."""
    matrix = affine(projection, z)[0].unflatten(0, (heads, -1))
    return torch.einsum("thd,hdw->thw", z.reshape(-1, *matrix.shape[:2]).to(matrix), matrix)
