"""Passing a site through a sparse autoencoder, whose features become a site."""

from __future__ import annotations

import math
import re
import warnings
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from typing import Any, ClassVar

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from ..engine.passes.agent_batch import Cells
from ..engine.passes.effects import Activations, Editor, Effects
from ..engine.state.edge import EdgeState
from ..errors import BridgelensError
from ..models.module_map import all_modules
from ..models.restoring import restoring
from ..models.sites import Sites, kind_of
from ..specs.fields import CHECKS, Check, check_name
from ..utils.devices import take_at
from .autoencoders import Autoencoder

_AT_ONCE = 2**23
"""How many features are dense at a time, where they are only recorded."""
_WRITTEN = (
    "embed",
    "pos_embed",
    "in",
    "resid_pre",
    "attn_out",
    "resid_mid",
    "mlp_in",
    "mlp_out",
    "resid_post",
    "out",
)
"""The sites that TransformerLens's `center_writing_weights` gives a mean of zero."""


@dataclass(frozen=True, eq=False, repr=False)
class SAE(Editor):
    """Passes a site's activation through a sparse autoencoder or a transcoder.

    Its features become the site `f"{site}.hook_sae_acts_post"`, at which any other edge of the
    graph can act.

    Args:
        target: The agent whose activations it gets.
        site: Where it reads.
        sae: An SAE or a transcoder from sae-lens or sparsify, or any torch module with the methods
            `encode` and `decode`.
        write: For a transcoder, the later site that its output replaces.
        error: Whether the reconstruction error is added back. The model is then unchanged until a
            feature is edited.

    Example:
        >>> sae = torch.nn.Module()  # Stands in for an SAE from sae-lens or sparsify.
        >>> sae.encode, sae.decode = torch.nn.Linear(768, 16), torch.nn.Linear(16, 768)
        >>> ctx, features = fed.fork(bl.Graph(bl.SAE("A", site, sae))), f"{site}.hook_sae_acts_post"
        >>> ctx.read("A", " Wednesday,", features)[features].shape
        torch.Size([1, 2, 16])
    """

    target: str
    site: str
    sae: Any
    _: KW_ONLY
    write: str | None = None
    error: bool = True

    _checks: ClassVar[Mapping[str, Check]] = {
        **CHECKS,
        "write": lambda name, value: value if value is None else check_name(name, value),
        "sae": lambda _, value: value if isinstance(value, Autoencoder) else Autoencoder(value),
    }

    @property
    def _features(self) -> str:
        return f"{self.site}.hook_sae_acts_post"

    def _sites(self, sites: Sites, of_source: Sites) -> dict[str, str]:
        names = [self.site, *filter(None, [self.write])]
        if [site for name in names for site in sites.expand(name)] != names:
            raise BridgelensError("an SAE belongs to one layer. Give an edge for each.")
        return dict(zip(names, names, strict=True))

    @restoring
    def _extend(self, sites: Sites) -> Sites:
        for site in self._sites(sites, sites):
            sites.require_width(site)
        if self._features in sites.modules:
            raise BridgelensError("another SAE reads this site of this agent. Use one at a time.")
        if self.sae.processing.get("fold_value_biases") and kind_of(self.site) in ("v", "z"):
            raise BridgelensError(
                "this SAE was trained on a model from which TransformerLens had removed the value "
                "biases, so it would get other activations here than it expects."
            )
        if (own := self.sae.site) and _stream(own) != _stream(self.site):
            warnings.warn(f"This SAE was trained at {own}, not at {self.site}.", stacklevel=2)
        if "Transcoder" in repr(self.sae) and not self.write:
            raise BridgelensError("a transcoder needs write=, the site that it predicts.")
        read, written = sites.shape(self.site), sites.shape(self.write or self.site)
        try:
            with torch.no_grad():
                features = self.sae.encode(torch.ones(1, *read))
                fits = self.sae.decode(features).numel() == math.prod(written)
        except RuntimeError:
            fits = False
        if not fits:
            raise BridgelensError(
                f"this SAE does not map {list(read)} to {list(written)}. Check that it was trained "
                "on this model and site."
            )
        added = {self._features: (tuple(features.shape[1:]), sites.first_changed(self.site))}
        return replace(sites, modules={**sites.modules, **added})

    def _edit(self, bound: EdgeState, effects: Effects, site: str, x: Activations) -> Activations:
        if site == self.site:
            effects.notes[bound] = self._pass_through(bound, effects, x)
        if site != (self.write or self.site):
            return x
        if bound not in effects.notes:
            raise BridgelensError(f"{self}: write must come after the site that it reads.")
        if (found := effects.notes.pop(bound)) is None:
            return x
        found = found.reshape(x.shape).to(x.device)
        kept = x if self.error else self._mean(bound, site, x)
        return effects.where_marked(bound, (kept + found).to(x.dtype), x)

    def _pass_through(self, bound: EdgeState, effects: Effects, x: Activations) -> Tensor | None:
        """The reconstruction. With `error`, how far edits have moved it, or None without edits."""
        name, read = self._features, x - self._mean(bound, self.site, x)
        if self.error and name not in effects.editors:
            effects.keep(name, partial(self._sparse, read, bound.known.shape(name)[0]))
            return None
        before = self.sae.encode(read.flatten(0, 1))
        after = before.unflatten(0, x.shape[:2])
        after = effects.edit(name, after) if name in effects.editors else after
        effects.keep(name, partial(_take_features, after))
        if not self.error:
            return self.sae.decode(after.flatten(0, 1)).flatten(1) + self.sae.skip(
                read.flatten(0, 1)
            )
        new, old = self.sae.decode(torch.stack([after.flatten(0, 1), before]))
        return new - old

    def _sparse(self, x: Activations, count: int, cells: Cells) -> Float[Tensor, "token feature"]:
        parts = take_at(x, *cells).split(max(1, _AT_ONCE // count))
        return torch.cat([self.sae.encode(part).to_sparse() for part in parts])

    def _mean(self, bound: EdgeState, site: str, x: Activations) -> Tensor | float:
        """What the SAE never saw, if it was trained on TransformerLens's centred activations."""
        if not (self.sae.processing.get("center_writing_weights") and kind_of(site) in _WRITTEN):
            return 0.0
        # TransformerLens centres only the models whose norms ignore the mean.
        kinds = {type(module).__name__ for module in all_modules(bound.model.module)}
        return x.mean(dim=-1, keepdim=True) if any("LayerNorm" in name for name in kinds) else 0.0


def _take_features(features: Activations, cells: tuple[np.ndarray, np.ndarray]) -> Tensor:
    found = take_at(features, *cells)
    return found if found.requires_grad else found.to_sparse()


def _stream(site: str) -> str:
    """One name for a block's output and the next block's input."""
    site = re.sub(r"(\d+)\.hook_(resid_post|out)$", lambda m: f"{int(m[1]) + 1}.hook_in", site)
    return site.replace("hook_resid_pre", "hook_in")
