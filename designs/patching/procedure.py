"""The settings of one probe-and-patch run."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

import bridgelens as bl


@dataclass(frozen=True)
class Procedure:
    """Which probe is fitted, at which layers, and against how many controls."""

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
