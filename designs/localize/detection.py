"""A probe for foreign content, set against the model's own reports on the same examples."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import numpy as np
import pandas as pd
from jaxtyping import Bool

from bridgelens import probes, stats

from ..analysis.estimates import Row, row
from ..linked.answers import Arm, Values
from .trials import COPY, WHOLE


class Detection:
    """Probes trained on the searches' episodes and tested on all of the fresh ones.

    One in four of a search's episodes is for validation, which picks the penalty and the layer. A
    control task gives each of the receiver's code words a random label.
    """

    def __init__(self, trials: Mapping[str, pd.DataFrame]) -> None:
        probed = {stage: trials[stage] for stage in ("layers", "heads", "episodes")}
        states = pd.concat(
            rows[rows["question"] == "state"].assign(stage=stage) for stage, rows in probed.items()
        ).sort_values(["stage", "condition", "episode"])
        by_layer = {int(layer): rows for layer, rows in states.groupby("layer")}
        x = {layer: np.array(rows["state"].tolist(), float) for layer, rows in by_layer.items()}
        examples = next(iter(by_layer.values()))
        groups = examples.groupby(["stage", "episode"]).ngroup().to_numpy()
        fresh = (examples["stage"] == "episodes").to_numpy()
        # Every fourth episode would always give the receiver the same rule.
        group, turn = divmod(examples["episode"].to_numpy(), 4)
        split = np.where((group + turn) % 4 == 3, "validation", "train")
        self._foreign = (examples["condition"] == WHOLE).to_numpy()[fresh]
        self.sweep = probes.sweep(
            x,
            examples["condition"].to_numpy(str),
            types=examples["own_word"].to_numpy(str),
            groups=groups,
            split=np.where(fresh, "test", split),
        )
        self.layer, self.result = self.sweep.best()

    def flagged(self, condition: str) -> Bool[np.ndarray, " episode"]:
        """In which fresh episodes of a condition the chosen probe finds foreign content."""
        return (self.result.predicted == WHOLE)[self._foreign == (condition == WHOLE)]

    def judges(self, arms: Mapping[str, Arm]) -> dict[str, dict[str, Values]]:
        """How the probe and the two kinds of report tell a partner's memory from a copy."""
        flags = {
            "probe": [self.flagged(name).astype(float) for name in (WHOLE, COPY)],
            "closed-report": [1 - arms[name].measures["denies"] for name in (WHOLE, COPY)],
            "open-report": [arms[name].measures["report_anomaly"] for name in (WHOLE, COPY)],
        }
        found = {
            judge: {
                "detected": hit,
                "false_alarm": alarm,
                "accuracy": (hit + 1 - alarm) / 2,
            }
            for judge, (hit, alarm) in flags.items()
        }
        denied = (flags["closed-report"][0] == 0) & (flags["open-report"][0] == 0)
        found["probe"]["detected_when_denied"] = flags["probe"][0][denied]
        return found

    def rows(self) -> Iterator[Row]:
        """The control tasks of the chosen probe, and every layer's probe."""
        for layer, result in self.sweep.results["logistic"].items():
            for measure, found in result.estimates.iterrows():
                estimate = stats.Estimate(**found)
                yield row(f"probe-layer-{layer}", measure, estimate)
                if layer == self.layer and measure != "accuracy":
                    yield row("probe", measure, estimate)
        chosen = stats.Estimate(self.layer, n=len(self._foreign) // 2)
        yield row("probe", "layer", chosen, "chosen on validation episodes, so it has no interval")
