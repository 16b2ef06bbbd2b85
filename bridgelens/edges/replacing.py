"""Replacing a part of an activation: some heads, some units, or a subspace."""

from __future__ import annotations

from functools import cached_property
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from ..engine.passes.effects import Editor
from ..errors import BridgelensError
from ..models.sites import Sites, by_key
from ..specs.fields import require_within
from ..specs.frozen import whole
from ..utils.devices import send


class PartEditor(Editor):
    """An edge with the fields `heads` and `subspace`, and perhaps `units`."""

    heads: Any
    subspace: Any

    def _check_part(self, sites: Sites, site: str) -> None:
        width = sites.shape(site)[-1]
        if self.heads and not sites.head_count(site):
            raise BridgelensError(f"{site} has no heads. Use hook_z, or leave heads out.")
        require_within(f"head of {site} numbered", self.heads, sites.head_count(site))
        if not by_key(site):
            require_within(f"unit of {site} numbered", getattr(self, "units", None), width)
        if self.subspace is not None and whole(self.subspace).shape[-1] != width:
            raise BridgelensError(f"the subspace must be [rank, width of {site}].")

    def _replace_part(
        self, old: Float[Tensor, "token ..."], new: Float[Tensor, "token ..."]
    ) -> Float[Tensor, "token ..."]:
        """`old`, with the edge's part taken from `new`."""
        if self.subspace is not None:
            axes, dual = self._projector
            new = (old.float() + (new.float() - old.float()) @ axes.T @ dual).to(old.dtype)
        for axis, chosen in ((1, self.heads), (old.ndim - 1, getattr(self, "units", None))):
            if chosen:
                mask = send(np.isin(np.arange(old.shape[axis]), chosen), old.device)
                new = new.where(mask.view(-1, *[1] * (old.ndim - 1 - axis)), old)
        return new

    @cached_property
    def _projector(self) -> list[Float[Tensor, "rank width"]]:
        """Two matrices whose product projects onto the subspace.

        A decomposition has no gradient where singular values are equal, as in an orthonormal basis.
        So it only conditions the basis, and the gradient comes from the normal equations. The work
        is done on the host, since not every device has float64.
        """
        basis = torch.atleast_2d(self.subspace).cpu().double()
        left, sizes, _ = torch.linalg.svd(basis.detach(), full_matrices=False)
        axes = (left / sizes).T[sizes > 1e-6 * sizes[0]] @ basis
        dual = torch.linalg.solve(axes @ axes.T, axes)
        return [send(x.float(), self.subspace.device) for x in (axes, dual)]
