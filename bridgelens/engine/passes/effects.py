"""What edges and users' hooks do to one batch's activations, and what is kept of them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from einops import rearrange
from jaxtyping import Float
from torch import Tensor

from ...errors import BridgelensError
from ...models.backend import Scoring
from ...models.sites import Sites, by_key, kind_of, no_key, site_name
from ...utils.devices import send, take_along, take_at
from ..state.edge import EdgeState, Recorder
from ..state.gradients import Origin
from ..state.kv_cache import Kept
from . import kernel
from .agent_batch import AgentBatch, Cells, Marker
from .buckets import length_buckets
from .view import View

Activations = Float[Tensor, "rows column ..."]


class Editor(Marker):
    """The role of changing activations at sites."""

    _role = "edit"

    def _sites(self, sites: Sites, of_source: Sites) -> dict[str, str]:
        return {site: site for site in sites.expand(vars(self)["site"])}

    def _edit(self, bound: EdgeState, effects: Effects, site: str, x: Activations) -> Activations:
        """The activations to go on with. `x` must be left as it is.

        It is called on a form of the edge whose tensors are on the device of `x`, in float32.
        """
        raise NotImplementedError


class Effects:
    def __init__(self, batch: AgentBatch, grad: bool, plain: bool) -> None:
        self.state = state = batch.state
        self.batch = batch
        self.keepers = batch.keepers()
        self.kept: list[tuple[int, EdgeState, str, Kept]] = []
        # Not bound methods: a cycle would keep dropped forks alive until the collector runs.
        self.editors: dict[str, list[Callable[[Effects, str, Activations], Activations]]] = {}
        for bound in state.acting(Editor, batch.name):
            if (batch.marks[bound] >= 0).any():
                for site in bound.sites:
                    self.editors.setdefault(site, []).append(partial(_edit, bound))
        for site, point in state.observers.points(batch.name, {*self.editors, *self.keepers}):
            self.editors.setdefault(site, []).append(partial(_observe, point))
        self.notes: dict[EdgeState, Any] = {}
        """What an edge carries from one of its sites to a later one."""
        self.origins: dict[str, Origin] = {}
        """With gradients, the name under which each recorded site's gradient will arrive."""
        recorders = state.acting(Recorder, batch.name) if grad else []
        self.retains = bool(recorders)
        for bound in recorders:
            for site in bound.sites.keys() & self.keepers.keys():
                if _retain not in (acts := self.editors.setdefault(site, [])):
                    acts.append(_retain)
        # Users' code, edits inside attention, and its scores need all rows in one grid.
        whole = plain or any(by_key(site) or kind_of(site) == "beta" for site in self.editors)
        whole |= any(kind_of(site) == "attn_scores" for site in self.keepers)
        parts = [batch.rows] if whole else length_buckets(batch)
        self.views = [View(state, batch.bucket(rows)) for rows in parts]
        self.view = self.views[0]
        """For where there is only one."""

    def edit(self, site: str, x: Activations) -> Activations:
        for act in self.editors[site]:
            x = act(self, site, x)
        return x

    def keep(
        self,
        site: str,
        take: Callable[[Cells], Tensor],
        layer: int | None = None,
        view: View | None = None,
    ) -> None:
        """Keeps what edges want of a site. For a pattern, give its `layer`.

        With a `view`, only its bucket is kept, and `take` gets rows as that counts them.
        """
        keepers, bucket = self.keepers.get(site, []), view.batch if view else self.batch
        if bucket is not self.batch:
            keepers = [
                (group, bound, (np.searchsorted(bucket.rows, rows[within]), columns[within]))
                for group, bound, (rows, columns) in keepers
                if (within := np.isin(rows, bucket.rows)).any()
            ]
        if not keepers:
            return
        view = view or self.view
        # All questions take theirs at once, since a pattern costs a reading of every key.
        down, across = zip(*(cells for _, _, cells in keepers), strict=True)
        whole, sizes = take((np.concatenate(down), np.concatenate(across))), [*map(len, down)]
        if whole.is_sparse:
            parts = np.split(np.arange(len(whole)), np.cumsum(sizes)[:-1])
            found: Sequence[Tensor] = [take_at(whole, part) for part in parts]
        else:
            found = whole.split(sizes)
        for (group, bound, cells), values in zip(keepers, found, strict=True):
            spliced = np.zeros_like(cells[0])
            if layer is not None:
                listed = view.listed(layer, cells)
                values = _compact(values, listed)
                spliced = listed[:, : view.reading.spliced].sum(axis=-1)
            kept = Kept(bucket.rows[cells[0]], bucket.index[cells], values, spliced)
            if site in self.origins:
                flat = np.ravel_multi_index(cells, self.batch.shape)
                kept = replace(kept, origin=self.origins[site], cells=flat)
            self.kept.append((group, bound, site, kept))

    def attend(self, layer: int, q: kernel.Queries, view: View, scoring: Scoring) -> kernel.Queries:
        reading = view.reading
        if not (self.editors or self.keepers):
            return kernel.attend(q, reading, scoring)[0]
        pattern, beta = site_name("pattern", layer), site_name("beta", layer)
        scores = site_name("attn_scores", layer)
        if {scores, pattern, beta} & self.editors.keys() or scores in self.keepers:
            found = self.at_scores(layer, kernel.scores(q, reading, scoring))
            weights = self.edit_pattern(layer, kernel.softmax(found, scoring))
            self.keep_pattern(layer, weights)
            return kernel.mix(weights, reading)
        z, share = kernel.attend(q, reading, scoring, with_share=beta in self.keepers)
        if share is not None:
            self.keep(beta, lambda cells: take_at(share, *cells), view=view)
        self.keep(pattern, partial(_weights_at, q, reading, scoring), layer, view)
        return z

    def keeps_attention(self, layer: int) -> bool:
        """Whether an edge wants something that only this layer's attention gives."""
        return any(site_name(k, layer) in self.keepers for k in ("attn_scores", "pattern", "beta"))

    def at_scores(self, layer: int, scores: kernel.Weights) -> kernel.Weights:
        """Edits and keeps the scores. No edit shows a key that is hidden."""
        site = site_name("attn_scores", layer)
        if site in self.editors:
            hidden = self.view.reading.bias.isneginf()
            scores = self._edit_by_key(site, layer, scores).masked_fill(hidden, -torch.inf)
        self.keep(site, lambda cells: take_at(scores.transpose(1, 2), *cells), layer)
        return scores

    def _edit_by_key(self, site: str, layer: int, x: kernel.Weights) -> kernel.Weights:
        listed = self.view.listed(layer)
        edited = self.edit(site, _compact(x.transpose(1, 2), listed))
        return _spread(edited, listed, no_key(site)).transpose(1, 2)

    def keep_pattern(self, layer: int, weights: kernel.Weights) -> None:
        pattern, beta = site_name("pattern", layer), site_name("beta", layer)
        self.keep(pattern, lambda cells: take_at(weights.transpose(1, 2), *cells), layer)
        self.keep(beta, lambda cells: take_at(kernel.share(weights, self.view.reading), *cells))

    def edit_pattern(self, layer: int, weights: kernel.Weights) -> kernel.Weights:
        pattern, beta = site_name("pattern", layer), site_name("beta", layer)
        if pattern in self.editors:
            weights = self._edit_by_key(pattern, layer, weights)
        if beta in self.editors:
            old = kernel.share(weights, self.view.reading)
            weights = self._reweigh(beta, weights, old, self.edit(beta, old))
        return weights

    def _reweigh(self, site: str, weights: Tensor, old: Tensor, new: Tensor) -> kernel.Weights:
        """Gives the spliced keys the share `new`, and the agent's own the rest (Eq. 1)."""
        changed = (new != old) & self.valid(old)
        if not (changed.any() or new.requires_grad):
            return weights
        movable = (old > 0) & (old != 1)
        if (changed & ~movable).any():
            raise BridgelensError(
                f"{site} was changed for a head that reads only its own keys or only spliced ones, "
                "so there is no attention to move. Edit it only where a Splice acts."
            )
        old, new = (share.where(movable & self.valid(share), 0.5) for share in (old, new))
        spliced, own = (
            rearrange(factor, "rows query head -> rows head query 1")
            for factor in (new / old, (1 - new) / (1 - old))
        )
        count = self.view.reading.spliced
        return torch.cat([weights[..., :count] * spliced, weights[..., count:] * own], dim=-1)

    def valid(self, x: Activations, cells: np.ndarray | None = None) -> Tensor:
        """A grid of booleans, shaped to broadcast against `x`."""
        grid = send(self.batch.valid if cells is None else cells, x.device)
        return grid.view(*grid.shape, *[1] * (x.ndim - 2))

    def where_marked(self, bound: EdgeState, new: Activations, old: Activations) -> Activations:
        return new.where(self.valid(old, self.batch.marks[bound] >= 0), old)

    def call(self, point: Any, call: Callable[[Tensor], object], x: Activations) -> Activations:
        """Hands user code a copy in TransformerLens's layout, which it may edit in place."""
        name, context = point.name, point.ctx
        turned = by_key(name)
        if (point._backward_hooks or point._backward_pre_hooks) and not x.requires_grad:
            x = x.detach().requires_grad_()
        given = (x.transpose(1, 2) if turned else x).clone()
        context["positions"] = send(self.batch.index.copy(), x.device)
        result = call(given)
        result = require_shape(
            f"What a hook at {name} returned", given if result is None else result, given.shape
        )
        return (result.transpose(1, 2) if turned else result).to(x).where(self.valid(x), x)


def _edit(bound: EdgeState, effects: Effects, site: str, x: Activations) -> Activations:
    return bound.edge._on(x.device, effects.batch.occasion)._edit(bound, effects, site, x)


def _retain(effects: Effects, site: str, x: Activations) -> Activations:
    x = x.view_as(x) if x.requires_grad else x.detach().requires_grad_()
    effects.origins[site] = effects.state.gradients.follow(x)
    return x


def _observe(point: Any, effects: Effects, site: str, x: Activations) -> Activations:
    return effects.call(point, point, x)


def require_shape(what: str, given: object, shape: Sequence[int]) -> Tensor:
    if not isinstance(given, Tensor) or given.shape != tuple(shape):
        found = list(given.shape) if isinstance(given, Tensor) else f"a {type(given).__name__}"
        raise BridgelensError(f"{what} must be a tensor of shape {list(shape)}, not {found}.")
    return given


def _weights_at(
    q: kernel.Queries, reading: kernel.KeyBlocks, scoring: Scoring, cells: Cells
) -> Float[Tensor, "cell head key"]:
    """The patterns of a few tokens, without computing the rest."""
    rows, columns = cells
    order, slots = np.argsort(rows), np.empty_like(rows)
    slots[order] = np.arange(len(rows)) - np.searchsorted(rows[order], rows[order])
    picked = np.zeros((len(q), slots.max() + 1), dtype=np.int64)
    picked[rows, slots] = columns
    at = picked[:, None, :, None]
    some = kernel.KeyBlocks(reading.keys, reading.values, take_along(reading.bias, at, 2))
    weights = kernel.weights(take_along(q, at, 2), some, scoring)
    return take_at(weights.transpose(1, 2), rows, slots)


def _compact(weights: Float[Tensor, "... head key"], listed: np.ndarray) -> Tensor:
    """Moves each token's listed keys to the front: padding and other branches leave no gaps."""
    order = np.argsort(~listed, axis=-1, stable=True)[..., None, : listed.sum(axis=-1).max()]
    return take_along(weights, order, -1)


def _spread(weights: Float[Tensor, "... head key"], listed: np.ndarray, fill: float) -> Tensor:
    """Undoes `_compact`. Weight that an edit put on padding or on later tokens is dropped."""
    place = (listed.cumsum(axis=-1) - 1).clip(min=0)
    spread = take_along(weights, place[..., None, :], -1)
    return spread.where(send(listed, weights.device).unsqueeze(-2), fill)


def by_row(gain: Any, x: Activations) -> float | Tensor:
    """A number, or one for each row, shaped to broadcast against `x`."""
    return gain if isinstance(gain, float) else gain.reshape(-1, *[1] * (x.ndim - 1))
