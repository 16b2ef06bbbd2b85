"""Kept activations as a TransformerLens `ActivationCache`, and back."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor
from transformer_lens import ActivationCache

from ..edges import Stored
from ..errors import BridgelensError, suggestion
from ..models.model import Model
from ..models.sites import kind_of, matching, site_name
from .memory import Kept, widen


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
                activations[site] = values.transpose(1, 2) if kind_of(site) == "pattern" else values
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
    if kind_of(site) == "pattern":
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


def stored(cache: Any, pattern: str) -> tuple[Stored, ...]:
    """A copy of what any `ActivationCache` holds at the sites that `pattern` names."""
    found = []
    for site in matching(pattern, cache.cache_dict):
        values = cache.cache_dict[site].detach().clone()
        values = values if cache.has_batch_dim else values[None]
        values = values.transpose(1, 2) if kind_of(site) == "pattern" else values
        if isinstance(cache, Cache):
            positions, ends = cache.positions[site].clone(), cache._ends
        else:
            ends = _lengths(cache, *values.shape[:2])
            positions = torch.arange(values.shape[1]).repeat(len(values), 1)
            for row, end in enumerate(ends):
                positions[row, end or values.shape[1] :] = -1
        found.append(Stored(site, values, positions, ends))
    if not found:
        raise BridgelensError(
            f"The cache has nothing at {pattern!r}.{suggestion(pattern, cache.cache_dict)} "
            "Record that site first."
        )
    return tuple(found)


def _lengths(cache: Any, rows: int, width: int) -> tuple[int, ...]:
    """The rows' lengths in TransformerLens's own cache, or zeros if it does not say."""
    ids = cache.input_ids
    pad = getattr(getattr(cache.model, "tokenizer", None), "pad_token_id", None)
    if rows > 1 and ids is None:  # It was given text, which it may have padded.
        return (0,) * rows
    if rows == 1 or pad is None:
        return (width,) * rows
    real = (ids != pad).int().cpu()
    if ids.shape != (rows, width) or len(real.argmax(dim=1).unique()) > 1:
        raise BridgelensError(
            "This cache is sliced or padded on the left, so its positions are not its rows' own. "
            "Make it with bl.Record, or feed the source as an agent."
        )
    trailing = real.flip(1).argmax(dim=1)
    return tuple((width - trailing + trailing.min()).tolist())
