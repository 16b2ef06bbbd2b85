"""What a `Patch` takes from a cache."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from ..engine.state.kv_cache import Kept, look_up
from ..errors import BridgelensError, suggestion
from ..models.sites import by_key, match_sites, no_key
from ..specs.frozen import Value
from ..utils.devices import take_at


@dataclass(frozen=True, eq=False, repr=False)
class Stored(Value):
    """A cache's activations at one site, each with the position that it stands for, or -1."""

    site: str
    values: Float[Tensor, "rows position ..."]
    positions: Int[Tensor, "rows position"]
    ends: tuple[int, ...]
    """For each row, the position from which negative ones count back, or 0 if that is unknown."""

    def __post_init__(self) -> None:
        self._set(values=self.values if self.values.requires_grad else self.values.clone())

    def _on(self, device: torch.device, occasion: object = None) -> Self:
        """A cache can be large, so only the tokens that are looked up go to another device."""
        return self

    def look_up(
        self, rows: Int[np.ndarray, " token"], index: Int[np.ndarray, " token"]
    ) -> Float[Tensor, "token ..."] | None:
        """The activations of these tokens, or None unless it has all. One row serves every row."""
        positions = self.positions.numpy()
        cells = np.nonzero(positions >= 0)
        kept = Kept(cells[0], positions[cells], take_at(self.values, *cells), cells[0] * 0)
        return look_up([kept], rows * (len(self.values) > 1), index, no_key(self.site))


def read_cache(cache: Any, pattern: str) -> tuple[Stored, ...]:
    """What any `ActivationCache` holds at the sites that `pattern` names."""
    found = []
    for site in match_sites(pattern, cache.cache_dict):
        values = cache.cache_dict[site].to_dense()
        values = values if cache.has_batch_dim else values[None]
        values = values.transpose(1, 2) if by_key(site) else values
        if hasattr(cache, "positions"):
            positions, ends = cache._tokens_at(site).clone(), cache._ends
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
