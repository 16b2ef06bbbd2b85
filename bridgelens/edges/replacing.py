"""Replacing a part of an activation: some heads, some units, or a subspace."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from ..devices import sent
from ..errors import BridgelensError
from ..fields import require_within
from ..models.sites import Sites, by_key


def check_part(edge: Any, sites: Sites, site: str) -> None:
    width = sites.shape(site)[-1]
    if edge.heads and not sites.head_count(site):
        raise BridgelensError(f"{site} has no heads. Use hook_z, or leave heads out.")
    require_within(f"head of {site} numbered", edge.heads, sites.head_count(site))
    if not by_key(site):
        require_within(f"unit of {site} numbered", getattr(edge, "units", None), width)
    if edge.subspace is not None and edge.subspace.shape[1] != width:
        raise BridgelensError(f"the subspace must be [rank, width of {site}].")


def replaced(
    edge: Any, old: Float[Tensor, "token ..."], new: Float[Tensor, "token ..."]
) -> Float[Tensor, "token ..."]:
    """`old`, with the edge's part taken from `new`."""
    if edge.subspace is not None:
        axes, dual = (sent(x, old.device) for x in _projector(edge.subspace))
        new = (old.float() + (new.float() - old.float()) @ axes.T @ dual).to(old.dtype)
    for axis, chosen in ((1, edge.heads), (old.ndim - 1, getattr(edge, "units", None))):
        if chosen:
            mask = sent(np.isin(np.arange(old.shape[axis]), chosen), old.device)
            new = new.where(mask.view(-1, *[1] * (old.ndim - 1 - axis)), old)
    return new


def _projector(basis: Float[Tensor, "rank width"]) -> tuple[Tensor, Tensor]:
    """Two matrices whose product projects onto the span of the basis.

    A decomposition has no gradient where singular values are equal, as in an orthonormal basis. So
    it only conditions the basis, and the gradient comes from the normal equations.
    """
    left, sizes, _ = torch.linalg.svd(basis.detach().double(), full_matrices=False)
    axes = (left / sizes).T[sizes > 1e-6 * sizes[0]] @ basis.double()
    return axes.float(), torch.linalg.solve(axes @ axes.T, axes).float()
