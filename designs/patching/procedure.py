"""The settings of one probe-and-patch run, and its stages."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

import bridgelens as bl

from ..study import Artifact, Stage
from . import locating, patches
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

    def probe_rows(self, model: bl.Model, episodes: Sequence[Episode]) -> Rows:
        """A row for each place and layer. The activations themselves are not kept."""
        layers = self.layers_of(model)
        return locating.probe_rows(
            model, episodes, layers, probe=self.probe, controls=self.controls, seed=self.seed
        )

    def patch_rows(
        self, model: bl.Model, pairs: Sequence[Pair], artifact: Artifact, sweep: bool = True
    ) -> Rows:
        """Patches along the probes in `artifact`: at its chosen layers, or with `sweep` at all."""
        if not (pairs and artifact.data):
            return []
        located = locating.Located(artifact)
        return patches.patch_rows(
            model, pairs, located, sweep=sweep, randoms=self.randoms, seed=self.seed
        )

    def probe_stage(self, name: str, episodes: Sequence[Episode]) -> Stage:
        """Its one item is all of the episodes, since a probe needs them together."""
        return Stage(name, [tuple(episodes)], self._probe, locating.choose)

    def _probe(self, model: bl.Model, batch: Sequence[Any], _: Mapping[str, Artifact]) -> Rows:
        return self.probe_rows(model, batch[0])
