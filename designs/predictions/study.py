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


class Predictions(PredictionsConfig):
    """Manipulations for which the paper's account of claiming makes a prediction.

    Its settings are the fields of `PredictionsConfig`.
    """

    study_version = 2

    def stages(self, n: int, seed: int) -> Sequence[Stage]:
        from . import trials

        return [Stage("episodes", draw(n, seed), partial(trials.rows, self), batch_size=24)]

    def estimates(self, trials: Mapping[str, DataFrame]) -> DataFrame:
        from . import analysis

        return analysis.estimates(self, trials["episodes"])

    def report(self, trials: Mapping[str, DataFrame], estimates: DataFrame) -> Report:
        from . import report

        return report.build(self, trials["episodes"], estimates)
