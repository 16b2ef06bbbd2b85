"""A site's kept activations as one padded tensor, which takes their gradients."""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from ...models.sites import by_key, no_key
from ...utils.devices import index, pick_rows, picker, send, take_along, take_at
from .gradients import Gradients, Origin, Reader
from .kv_cache import Kept, widen

Tokens = Int[np.ndarray, " token"]

_DENSE = 2**25
"""Sparse features stay sparse if they would be more numbers than this."""


def pad_kept(
    kept: Sequence[Kept], rows: int, site: str, device: torch.device, gradients: Gradients
) -> tuple[Float[Tensor, "rows ..."], Int[Tensor, "rows position"]]:
    """The activations in TransformerLens's layout, and which token each entry is, or -1."""
    layout = _Layout(kept, rows, site)
    width = max(part.values.shape[-1] for part in kept)
    tokens = np.flatnonzero(layout.column >= 0)
    if all(part.values.is_sparse for part in kept) and layout.positions.size * width > _DENSE:
        sparse = take_at(torch.cat([part.values for part in kept]).to(device), tokens).coalesce()
        token, feature = sparse.indices()
        cells = send(np.stack([layout.row[tokens], layout.column[tokens]]), device)[:, token]
        at, shape = torch.cat([cells, feature[None]]), (*layout.positions.shape, width)
        found = torch.sparse_coo_tensor(at, sparse.values(), shape, check_invariants=False)
        return found.coalesce(), torch.from_numpy(layout.positions)
    parts = [widen(part.values.to_dense(), width) for part in kept]
    values = (torch.cat(parts) if parts[1:] else parts[0]).to(device)
    values = layout.align_keys(pick_rows(values, picker(tokens, device)), tokens, no_key(site))
    places, grid = (layout.row[tokens], layout.column[tokens]), layout.positions.shape
    if by_key(site) and np.array_equal(places, np.indices(grid).reshape(2, -1)):
        whole = values.unflatten(0, grid)  # Aligning has made a copy already, and a large one.
    else:
        whole = values.new_zeros(*grid, *values.shape[1:])
        whole[index(whole, *places)] = values
    whole = gradients.track_backward(layout.swap_head_axis(whole))

    ends = np.cumsum([len(part.rows) for part in kept])
    readers: list[tuple[Origin, Reader]] = []
    for part, tokens in zip(kept, np.split(np.arange(ends[-1]), ends[:-1]), strict=True):
        if part.origin is not None and whole.requires_grad:
            # The reader holds no activations, since the graph that holds it would then hold itself.
            take = partial(layout.take_gradient, weakref.ref(whole), tokens, part.cells)
            readers.append((part.origin, take))
    gradients.subscribe(whole, readers)
    return whole, torch.from_numpy(layout.positions)


class _Layout:
    """Where each kept token lies. One that two edges kept has its second column at -1."""

    def __init__(self, kept: Sequence[Kept], rows: int, site: str) -> None:
        self._site = site
        self.row, self._index, self._spliced = (
            np.concatenate([getattr(part, name) for part in kept])
            for name in ("rows", "index", "spliced")
        )
        order = np.unique(self.row << 32 | self._index, return_index=True)[1]
        self.column = np.full(len(self.row), -1)
        self.column[order] = np.arange(len(order)) - np.searchsorted(
            self.row[order], self.row[order]
        )
        self.positions = np.full((rows, self.column.max() + 1), -1)
        self.positions[self.row[order], self.column[order]] = self._index[order]
        unknown = np.concatenate([[part.cells is None] * len(part.rows) for part in kept])
        self._unknown = np.flatnonzero(unknown & (self.column >= 0))
        """The tokens that have no gradient of their own."""
        self._own = np.zeros(rows, dtype=np.int64)
        """The column at which each row's own keys start."""
        np.maximum.at(self._own, self.row, self._spliced)

    def swap_head_axis(self, x: Tensor) -> Tensor:
        return x.transpose(1, 2) if by_key(self._site) else x

    def align_keys(self, x: Float[Tensor, "token ..."], tokens: Tokens, fill: float) -> Tensor:
        """Starts a row's own keys at one column, however many spliced ones its tokens saw."""
        if not by_key(self._site):
            return x
        own, spliced = self._own[self.row[tokens], None], self._spliced[tokens, None]
        column = np.arange((self._own[self.row] + self._index).max() + 1)
        source = np.where(column < own, column, column - own + spliced)
        real = (column < spliced) | ((column >= own) & (column <= own + self._index[tokens, None]))
        found = take_along(x, source.clip(max=x.shape[-1] - 1)[:, None], -1)
        return found.where(send(real, x.device)[:, None], fill)

    def take_gradient(
        self,
        holder: weakref.ref[Tensor],
        tokens: Tokens,
        cells: Tokens | None,
        gradient: Float[Tensor, "rows column ..."],
    ) -> bool:
        """Adds what some tokens got to the padded tensor's gradient, if that tensor still lives."""
        if (whole := holder()) is None:
            return False
        with warnings.catch_warnings(action="ignore"):  # Of reading a .grad that is not there yet.
            total = whole.grad
        if total is None:
            total = torch.zeros_like(whole)
            self._add(total, self._unknown, torch.nan)
            if len(self._unknown):
                warnings.warn(
                    f"Some tokens at {self._site} have no gradient, and get NaN: they were read "
                    "without gradients, or as one row that later became many. Feed them with "
                    "grad=True, once for each row.",
                    stacklevel=1,
                )
        if cells is not None:
            counted = self.column[tokens] >= 0
            values = take_at(gradient.flatten(0, 1), cells[counted]).to(total.device)
            self._add(total, tokens[counted], self.align_keys(values, tokens[counted], 0))
        whole.grad = total
        return True

    def _add(self, total: Tensor, tokens: Tokens, values: Tensor | float) -> None:
        self.swap_head_axis(total)[index(total, self.row[tokens], self.column[tokens])] += values
