"""Kept activations as a TransformerLens `ActivationCache`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor
from transformer_lens import ActivationCache

from .engine.state.memory import Kept, widen
from .errors import BridgelensError
from .model import Model
from .models.sites import by_key, site_name


class _NotRecorded(BridgelensError, KeyError):
    """Also a KeyError, which TransformerLens's own code expects of a cache."""


class Cache(ActivationCache):
    """Rows are padded with zeros on the right."""

    positions: dict[str, Int[Tensor, "rows position"]]
    """By site, which of the agent's tokens each entry stands for, or -1 for padding."""

    def __init__(
        self, model: Model, ends: Sequence[int], recorded: Mapping[str, Sequence[Kept]]
    ) -> None:
        activations, self.positions, self._ends = {}, {}, tuple(ends)
        for site in model._driver.sites.names:
            if site in recorded:
                values, self.positions[site] = _padded(recorded[site], len(ends), site)
                activations[site] = values.transpose(1, 2) if by_key(site) else values
        super().__init__(activations, model)

    @property
    def model(self) -> Any:
        """The bridge that TransformerLens's analyses consult, built only if one does."""
        return self._model.bridge()

    @model.setter
    def model(self, model: Model) -> None:
        self._model = model

    def __getitem__(self, key: Any) -> Tensor:
        if key != "ln_final.hook_scale":
            try:
                return super().__getitem__(key)
            except KeyError as error:
                raise _NotRecorded(f"{error} is not in the cache. Add it to a Record.") from None
        # `apply_ln=True` asks for the final norm's scale, which follows from its input.
        cfg = self.model.cfg
        x = self[site_name("resid_post", cfg.n_layers - 1)].float()
        x = x - x.mean(dim=-1, keepdim=True) if cfg.normalization_type.startswith("LN") else x
        return (x.square().mean(dim=-1, keepdim=True) + cfg.eps).sqrt()


def _padded(
    kept: Sequence[Kept], rows: int, site: str
) -> tuple[Float[Tensor, "rows position ..."], Int[Tensor, "rows position"]]:
    row, index, spliced = (
        np.concatenate([getattr(part, name) for part in kept])
        for name in ("rows", "index", "spliced")
    )
    width = max(part.values.shape[-1] for part in kept)
    values = torch.cat([widen(part.values, width) for part in kept])
    if by_key(site):
        values = _aligned(values, row, index, spliced)
    order = np.unique(row << 32 | index, return_index=True)[1]
    row = row[order]
    column = np.arange(len(row)) - np.searchsorted(row, row)
    padded = values.new_zeros(rows, column.max() + 1, *values.shape[1:])
    padded[row, column] = values[order]
    positions = np.full(padded.shape[:2], -1)
    positions[row, column] = index[order]
    return padded, torch.from_numpy(positions)


def _aligned(
    patterns: Float[Tensor, "token head key"],
    row: np.ndarray,
    index: np.ndarray,
    spliced: np.ndarray,
) -> Float[Tensor, "token head key"]:
    """Starts a row's own keys at one column, though its tokens saw more or fewer spliced ones."""
    most = np.zeros(row.max() + 1, dtype=np.int64)
    np.maximum.at(most, row, spliced)
    own, spliced = most[row][:, None], spliced[:, None]
    column = np.arange((own[:, 0] + index).max() + 1)
    source = np.where(column < own, column, column - own + spliced)
    real = (column < spliced) | ((column >= own) & (column <= own + index[:, None]))
    at, real = (torch.from_numpy(x).to(patterns.device)[:, None] for x in (source * real, real))
    return patterns.take_along_dim(at, dim=-1) * real
