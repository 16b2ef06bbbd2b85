"""The settings of one probe-and-patch run."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

import bridgelens as bl

from ..study import Artifact
from . import fitting, locating, patches
from .episodes import Episode, Pair

Rows = list[dict[str, Any]]


@dataclass(frozen=True)
class Procedure:
    """Probe the residual at every place and layer, then patch other episodes there."""

    probe: Literal["logistic", "ridge", "mean-difference"] = "logistic"
    layers: Sequence[int] | None = None
    depths: int = 8
    """How many evenly spaced layers to take, if `layers` names none."""
    controls: int = 5
    """Control tasks."""
    randoms: int = 4
    """Random subspaces for each pair at a chosen layer. Other layers get one."""
    seed: int = 0
    untrained: bool = False
    """Whether the same probe is also fitted on a model with random weights."""

    def layers_of(self, model: bl.Model) -> list[int]:
        """The last layer is taken only if named: no later token reads what it writes."""
        if self.layers is None:
            spaced = np.linspace(0, model.n_layers - 1, self.depths + 1)[1:]
            return sorted({max(0, int(depth) - 1) for depth in np.ceil(spaced)})
        if not self.layers or not all(0 <= layer < model.n_layers for layer in self.layers):
            raise bl.BridgelensError(
                f"layers is {list(self.layers)}, but {model.name} has layers 0 to "
                f"{model.n_layers - 1}. Choose among those."
            )
        return sorted(set(self.layers))

    def probe_rows(
        self,
        model: bl.Model,
        episodes: Sequence[Episode],
        tried: Sequence[Pair] = (),
        smallest: float = 0.0,
    ) -> Rows:
        """A row for each place and layer. The activations themselves are not kept.

        With `tried`, a site can be chosen only if its whole residual moves those pairs' answers by
        `smallest`, unless none does.
        """
        layers = self.layers_of(model)
        moved = patches.whole_effects(model, tried, layers) if tried else {}
        rows = fitting.probe_rows(self, model, episodes, fitting.Chooser(moved, smallest))
        for row in rows if moved else ():
            row["validation_whole"] = float(np.mean(moved[row["place"], row["layer"]]))
        return rows

    def patch_rows(
        self, model: bl.Model, pairs: Sequence[Pair], artifact: Artifact, every_layer: bool = True
    ) -> Rows:
        """Patches along the probes in `artifact`, at every layer or at each place's chosen one."""
        if not (pairs and artifact.data):
            return []
        located = locating.Located(artifact)
        return patches.patch_rows(model, pairs, located, every_layer, self.randoms, self.seed)
