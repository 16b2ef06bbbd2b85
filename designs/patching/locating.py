"""Where a stage's probes are, and which of their sites it chose."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from pandas import DataFrame
from torch import Tensor

from bridgelens import probes

from ..study import Artifact

VARIABLES = ("label", "aside")


def choose(rows: DataFrame, artifacts: Mapping[str, Artifact] | None = None) -> Artifact:
    """A probe stage's `fit`: all of its probes, and the sites chosen. `Located` reads it."""
    if rows.empty:
        return Artifact()
    rows = rows.reset_index(drop=True)
    variables = [variable for variable in VARIABLES if f"{variable}_coef" in rows]
    tensors = {
        f"{row['place']}/{row['layer']}/{name}": torch.tensor(row[name], dtype=torch.float64)
        for row in rows.to_dict("records")
        for name in (f"{v}_{part}" for v in variables for part in ("coef", "intercept"))
    }
    data = {
        "layers": sorted(set(rows["layer"].tolist())),
        "chosen": {row.place: int(row.layer) for row in rows[rows["chosen"]].itertuples()},
        "best": rows.loc[rows["best"], "place"].item(),
        "classes": {variable: list(rows[f"{variable}_classes"][0]) for variable in variables},
    }
    return Artifact(tensors, data)


class Located:
    """A stage's probes, with the `layers` probed, each place's `chosen` one and the `best`.

    Args:
        artifact: What that stage fitted.

    Example:
        The artifact usually comes from a run of Design B, as `run.artifacts["own-probe"]`. This one
        is made by hand, and holds one probe.

        >>> from bridgelens.designs.patching import Located
        >>> fit = {"last/4/label_coef": torch.eye(8)[:1], "last/4/label_intercept": torch.ones(1)}
        >>> classes = {"label": ["concord", "conflict"]}
        >>> data = {"layers": [4], "chosen": {"last": 4}, "best": "last", "classes": classes}
        >>> located = Located(designs.Artifact(fit, data))
        >>> located.best, located.subspace("last", 4).shape
        (('last', 4), torch.Size([1, 8]))
    """

    def __init__(self, artifact: Artifact) -> None:
        self._tensors = artifact.tensors
        self.classes: Mapping[str, list[str]] = artifact.data["classes"]
        self.layers: list[int] = artifact.data["layers"]
        self.chosen: Mapping[str, int] = artifact.data["chosen"]
        self.best: tuple[str, int] = (artifact.data["best"], self.chosen[artifact.data["best"]])

    def subspace(
        self, place: str, layer: int, variable: str = "label"
    ) -> Float[Tensor, "rank width"]:
        """Orthonormal rows. There are none where the classes' activations do not differ.

        Args:
            place: The name of a place in the episodes.
            layer: One of `layers`.
            variable: "label", or "aside" if the episodes had a second variable.
        """
        probe = self._probe(place, layer, variable)
        return probe.subspace if probe.coef_.any() else torch.zeros(0, probe.n_features_in_)

    def lead(
        self, place: str, layer: int, variable: str, first: str, second: str
    ) -> Float[Tensor, " width"]:
        """The weights of `first`'s score less those of `second`'s: zeros if either is unknown.

        Args:
            place: The name of a place in the episodes.
            layer: One of `layers`.
            variable: "label", or "aside" if the episodes had a second variable.
            first: A class of that variable.
            second: Another.
        """
        weights, classes = self._tensors[f"{place}/{layer}/{variable}_coef"], self.classes[variable]
        if first not in classes or second not in classes:
            return torch.zeros(weights.shape[1])
        if len(classes) == 2:
            weights = torch.cat([torch.zeros_like(weights), weights])
        return (weights[classes.index(first)] - weights[classes.index(second)]).float()

    def _probe(self, place: str, layer: int, variable: str) -> Any:
        probe: Any = probes.RidgeProbe()  # Once fitted, linear probes differ in their weights only.
        probe.coef_, probe.intercept_ = (
            self._tensors[f"{place}/{layer}/{variable}_{part}"].numpy()
            for part in ("coef", "intercept")
        )
        probe.classes_ = np.array(self.classes[variable])
        probe.n_features_in_ = probe.coef_.shape[1]
        return probe
