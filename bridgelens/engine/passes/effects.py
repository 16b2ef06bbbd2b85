"""What edges and users' hooks do to one lane's activations, and what is kept of them."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from einops import rearrange
from jaxtyping import Float
from torch import Tensor

from ...devices import sent, taken
from ...errors import BridgelensError
from ...models.driver import Scoring
from ...models.sites import Sites, by_key, site_name
from ..state.edge import Bound
from ..state.memory import Kept
from ..state.state import State
from . import kernel
from .lane import Cells, Lane, Marker
from .view import View

Activations = Float[Tensor, "rows column ..."]


class Editor(Marker):
    """The role of changing activations at sites."""

    _role = "edit"

    def _sites(self, sites: Sites) -> dict[str, str]:
        return {site: site for site in sites.expand(vars(self)["site"])}

    def _edit(self, bound: Bound, effects: Effects, site: str, x: Activations) -> Activations:
        """The activations to go on with. `x` must be left as it is."""
        raise NotImplementedError


class Effects:
    def __init__(self, state: State, lane: Lane) -> None:
        self.state, self.lane = state, lane
        self.view = View(state, lane)
        self.keepers = lane.keepers()
        self.kept: list[tuple[int, Bound, str, Kept]] = []
        # Not bound methods: a cycle would keep dropped forks alive until the collector runs.
        self.editors: dict[str, list[Callable[[Effects, str, Activations], Activations]]] = {}
        for bound in state.acting(Editor, lane.name):
            if (lane.marks[bound] >= 0).any():
                for site in bound.sites:
                    self.editors.setdefault(site, []).append(partial(bound.edge._edit, bound))
        for site, point in state.observers.points(lane.name):
            self.editors.setdefault(site, []).append(partial(_observe, point))

    def edit(self, site: str, x: Activations) -> Activations:
        for act in self.editors[site]:
            x = act(self, site, x)
        return x

    def keep(self, site: str, take: Callable[[Cells], Tensor], layer: int | None = None) -> None:
        """Keeps what edges want of a site. For a pattern, give its `layer`."""
        if not (keepers := self.keepers.get(site)):
            return
        # All questions take theirs at once, since a pattern costs a reading of every key.
        rows, columns = zip(*(cells for _, _, cells in keepers), strict=True)
        found = take((np.concatenate(rows), np.concatenate(columns))).split([*map(len, rows)])
        for (group, bound, cells), values in zip(keepers, found, strict=True):
            spliced = np.zeros_like(cells[0])
            if layer is not None:
                listed = self.view.listed(layer, cells)
                values = _compact(values, listed)
                spliced = listed[:, : self.view.reading.spliced].sum(axis=-1)
            kept = Kept(cells[0], self.lane.index[cells], values, spliced)
            self.kept.append((group, bound, site, kept))

    def attend(self, layer: int, q: kernel.Queries, scoring: Scoring) -> kernel.Queries:
        reading = self.view.reading
        if not (self.editors or self.keepers):
            return kernel.attend(q, reading, scoring)[0]
        pattern, beta = site_name("pattern", layer), site_name("beta", layer)
        if pattern in self.editors or beta in self.editors:
            weights = self.edit_pattern(layer, kernel.weights(q, reading, scoring))
            self.keep_pattern(layer, weights)
            return kernel.mix(weights, reading)
        z, share = kernel.attend(q, reading, scoring, with_share=beta in self.keepers)
        if share is not None:
            self.keep(beta, lambda cells: taken(share, *cells))
        self.keep(pattern, partial(_weights_at, q, reading, scoring), layer)
        return z

    def keep_pattern(self, layer: int, weights: kernel.Weights) -> None:
        pattern, beta = site_name("pattern", layer), site_name("beta", layer)
        self.keep(pattern, lambda cells: taken(weights.transpose(1, 2), *cells), layer)
        self.keep(beta, lambda cells: taken(kernel.share(weights, self.view.reading), *cells))

    def edit_pattern(self, layer: int, weights: kernel.Weights) -> kernel.Weights:
        pattern, beta = site_name("pattern", layer), site_name("beta", layer)
        if pattern in self.editors:
            listed = self.view.listed(layer)
            edited = self.edit(pattern, _compact(weights.transpose(1, 2), listed))
            weights = _spread(edited, listed).transpose(1, 2)
        if beta in self.editors:
            old = kernel.share(weights, self.view.reading)
            weights = self._reweigh(beta, weights, old, self.edit(beta, old))
        return weights

    def _reweigh(self, site: str, weights: Tensor, old: Tensor, new: Tensor) -> kernel.Weights:
        """Gives the spliced keys the share `new`, and the agent's own the rest (Eq. 1)."""
        changed = (new != old) & self.valid(old)
        if not changed.any():
            return weights
        if (changed & ((old == 0) | (old == 1))).any():
            raise BridgelensError(
                f"{site} was changed for a head that reads only its own keys or only spliced ones, "
                "so there is no attention to move. Edit it only where a Splice acts."
            )
        spliced, own = (
            rearrange(factor.where(changed, 1), "rows query head -> rows head query 1")
            for factor in (new / old, (1 - new) / (1 - old))
        )
        count = self.view.reading.spliced
        return torch.cat([weights[..., :count] * spliced, weights[..., count:] * own], dim=-1)

    def valid(self, x: Activations, cells: np.ndarray | None = None) -> Tensor:
        """A grid of booleans, shaped to broadcast against `x`."""
        grid = sent(self.lane.valid if cells is None else cells, x.device)
        return grid.view(*grid.shape, *[1] * (x.ndim - 2))

    def call(self, point: Any, call: Callable[[Tensor], object], x: Activations) -> Activations:
        """Hands user code a copy in TransformerLens's layout, which it may edit in place."""
        name, context = point.name, point.ctx
        turned = by_key(name)
        given = (x.transpose(1, 2) if turned else x).clone()
        context["positions"] = sent(self.lane.index.copy(), x.device)
        result = call(given)
        result = require_shape(
            f"What a hook at {name} returned", given if result is None else result, given
        )
        return (result.transpose(1, 2) if turned else result).to(x).where(self.valid(x), x)


def _observe(point: Any, effects: Effects, site: str, x: Activations) -> Activations:
    return effects.call(point, point, x)


def require_shape(what: str, given: object, like: Tensor) -> Tensor:
    if not isinstance(given, Tensor) or given.shape != like.shape:
        found = list(given.shape) if isinstance(given, Tensor) else f"a {type(given).__name__}"
        raise BridgelensError(f"{what} must be a tensor of shape {list(like.shape)}, not {found}.")
    return given


def _weights_at(
    q: kernel.Queries, reading: kernel.Reading, scoring: Scoring, cells: Cells
) -> Float[Tensor, "cell head key"]:
    """The patterns of a few tokens, without computing the rest."""
    rows, columns = cells
    order, slots = np.argsort(rows), np.empty_like(rows)
    slots[order] = np.arange(len(rows)) - np.searchsorted(rows[order], rows[order])
    picked = np.zeros((len(q), slots.max() + 1), dtype=np.int64)
    picked[rows, slots] = columns
    at = sent(picked, q.device)[:, None, :, None]
    some = kernel.Reading(reading.keys, reading.values, reading.bias.take_along_dim(at, dim=2))
    weights = kernel.weights(q.take_along_dim(at, dim=2), some, scoring)
    return taken(weights.transpose(1, 2), rows, slots)


def _compact(weights: Float[Tensor, "... head key"], listed: np.ndarray) -> Tensor:
    """Moves each token's listed keys to the front: padding and other branches leave no gaps."""
    order = np.argsort(~listed, axis=-1, stable=True)[..., None, : listed.sum(axis=-1).max()]
    return weights.take_along_dim(sent(order, weights.device), dim=-1)


def _spread(weights: Float[Tensor, "... head key"], listed: np.ndarray) -> Tensor:
    """Undoes `_compact`. Weight that an edit put on padding or on later tokens is dropped."""
    place = sent((listed.cumsum(axis=-1) - 1).clip(min=0), weights.device)
    spread = weights.take_along_dim(place.unsqueeze(-2), dim=-1)
    return spread.where(sent(listed, weights.device).unsqueeze(-2), 0)
