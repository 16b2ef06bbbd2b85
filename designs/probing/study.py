"""The study's stages and results. Listing protocols must be quick, so methods import late."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from ..study import Report, Stage
from .config import BY_TOKEN, ProbingConfig
from .materials import split_examples

if TYPE_CHECKING:
    from pandas import DataFrame


class Probing(ProbingConfig):
    """Which layers hold a label, by probes beside their controls. `n` counts texts.

    Its settings are the fields of `ProbingConfig`.
    """

    study_version = 5

    def stages(self, n: int, seed: int) -> list[Stage]:
        from .trials import Trials

        return Trials(self, split_examples(self.examples, n, seed, self.task), seed).stages()

    def estimates(self, trials: Mapping[str, DataFrame]) -> DataFrame:
        from .analysis import estimates

        return estimates(trials, self.task == "regression")

    def report(self, trials: Mapping[str, DataFrame], estimates: DataFrame) -> Report:
        from .report import build

        return build(self, trials, estimates)

    def best_probe(self, trials: Mapping[str, DataFrame]) -> tuple[str, Any] | None:
        """The first probe that is no MLP, at the site where it did best on validation."""
        import numpy as np

        from bridgelens.probes.storage import restore

        from .analysis import best, detections

        if (name := next((name for name in self.probes if name != "mlp"), None)) is None:
            return None
        row = best(trials["probes"], name)
        kind = "regression" if self.task == "regression" else name
        kept = ["coef", "intercept", "mean"] if name in BY_TOKEN else ["coef", "intercept"]
        weights = {f"{key}_": np.array(row[key]) for key in kept}
        settings = json.loads(row.settings)
        probe = restore(kind, settings, weights, row.get("classes"), self.positive)
        probe.site_, probe.pool_ = row.site, self.pool
        probe.thresholds_ = {k: x for one in detections(row)[:1] for k, x in one.thresholds.items()}
        return row.site, probe
