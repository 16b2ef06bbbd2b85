"""The settings of one probe-and-patch run."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import compress
from typing import Literal

import numpy as np
from pandas import DataFrame

import bridgelens as bl

from ..study import Artifact
from . import fitting, locating, patches
from .episodes import Episode, Pair
from .fitting import Rows

_AS_GOOD = 0.05  # Validation cannot rank sites that lie this near the most accurate one.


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

        With `tried`, whose pairs need a control donor and a reference, sites are chosen by what
        patches do to those pairs. A site matters if its subspace, or the control donor's whole
        residual, closes `smallest` of their log-odds gap.
        """
        merits = partial(_by_effect, model, tried, smallest) if tried else None
        return fitting.probe_rows(self, model, episodes, merits)

    def patch_rows(
        self, model: bl.Model, pairs: Sequence[Pair], artifact: Artifact, every_layer: bool = True
    ) -> Rows:
        """Patches along the probes in `artifact`, at every layer or at each place's chosen one."""
        if not (pairs and artifact.data):
            return []
        located = locating.Located(artifact)
        return patches.patch_rows(model, pairs, located, every_layer, self.randoms, self.seed)


def _by_effect(
    model: bl.Model, tried: Sequence[Pair], smallest: float, rows: Rows
) -> list[tuple[bool, bool, float]]:
    """Sites that matter go first, then the most accurate, then those where the patch does most.

    It also notes each site's two shifts in its row.
    """
    sites = [(row["place"], row["layer"]) for row in rows]
    located = locating.Located(locating.choose(DataFrame(rows)))
    found = patches.shifts(model, tried, located, sites, whole="control")
    least = smallest * patches.gaps(model, tried, found.before).mean()
    for row, site in zip(rows, sites, strict=True):
        for name, patch in (
            ("validation_shift", "subspace"),
            ("validation_whole", "whole-control"),
        ):
            row[name] = float(found.by_patch[patch, site].mean())
    matters = [max(row["validation_whole"], row["validation_shift"]) >= least for row in rows]
    accuracies = [row["validation_accuracy"] for row in rows]
    top = max(compress(accuracies, matters), default=max(accuracies))
    return [
        (matter, accuracy >= top - _AS_GOOD, round(row["validation_shift"], 3))
        for row, matter, accuracy in zip(rows, matters, accuracies, strict=True)
    ]
