"""The study's stages and results. Listing protocols must be quick, so methods import late."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING

from ..linked.episodes import draw
from ..study import Report, Stage
from .config import PredictionsConfig

if TYPE_CHECKING:
    from pandas import DataFrame

    from .analysis import PredictionsAnalysis


class Predictions(PredictionsConfig):
    """Manipulations for which the paper's account of claiming makes a prediction.

    Its settings are the fields of `PredictionsConfig`.

    Example:
        >>> study = designs.Predictions(predictions=["position", "agents"], agents=5)
        >>> [(stage.name, len(stage.items)) for stage in study.stages(48, seed=0)]
        [('episodes', 48)]
    """

    study_version = 2

    def stages(self, n: int, seed: int) -> Sequence[Stage]:
        from . import trials

        return [Stage("episodes", draw(n, seed), partial(trials.rows, self), batch_size=24)]

    def analyse(self, trials: Mapping[str, DataFrame]) -> PredictionsAnalysis:
        from .analysis import PredictionsAnalysis

        return PredictionsAnalysis(self, trials["episodes"])

    def report(self, trials: Mapping[str, DataFrame], estimates: DataFrame) -> Report:
        from . import report

        return report.build(self.analyse(trials), estimates)
