"""One probe-and-patch run."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from itertools import compress

from pandas import DataFrame

import bridgelens as bl

from ..study import Artifact
from . import fitting, locating, patches
from .config import ProcedureConfig
from .episodes import Episode, PatchPair
from .fitting import Rows

_AS_GOOD = 0.05  # Validation cannot rank sites that lie this near the most accurate one.


class Procedure(ProcedureConfig):
    """Probe the residual at every place and layer, then patch other episodes there."""

    def probe_rows(
        self,
        model: bl.Model,
        episodes: Sequence[Episode],
        tried: Sequence[PatchPair] = (),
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
        self,
        model: bl.Model,
        pairs: Sequence[PatchPair],
        artifact: Artifact,
        every_layer: bool = True,
    ) -> Rows:
        """Patches along the probes in `artifact`, at every layer or at each place's chosen one."""
        if not (pairs and artifact.data):
            return []
        located = locating.Located(artifact)
        return patches.patch_rows(model, pairs, located, every_layer, self.randoms, self.seed)


def _by_effect(
    model: bl.Model, tried: Sequence[PatchPair], smallest: float, rows: Rows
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
