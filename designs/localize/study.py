"""The study's stages and results. Listing protocols must be quick, so methods import late."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING

from ..linked.episodes import draw
from ..study import Report, Stage
from .config import LocalizeConfig

if TYPE_CHECKING:
    from pandas import DataFrame


class Localize(LocalizeConfig):
    """Narrows a memory link to layers, heads and spans, and probes for what it brings in.

    Its settings are the fields of `LocalizeConfig`.
    """

    study_version = 3

    def stages(self, n: int, seed: int) -> Sequence[Stage]:
        from . import parts, ranking, trials

        size = min(self.search, max(n, 4))
        stage = partial(Stage, batch_size=24)
        layers, heads = (draw(size, seed, pool) for pool in ("strength", "signal"))
        best_heads = partial(parts.best_heads, self.head_share)
        cuts = partial(ranking.cuts, self.ranked, seed)
        ranked = [
            stage("gradients", heads, partial(ranking.gradient_rows, self), cuts),
            stage("cuts", draw(n, seed), partial(ranking.cut_rows, self)),
        ]
        return [
            *(ranked if self.ranked else ()),
            stage("layers", layers, partial(trials.layer_rows, self), parts.best_bands),
            stage("heads", heads, partial(trials.head_rows, self), best_heads),
            stage("episodes", draw(n, seed), partial(trials.episode_rows, self)),
        ]

    def estimates(self, trials: Mapping[str, DataFrame]) -> DataFrame:
        from . import analysis

        return analysis.estimates(self, trials)

    def report(self, trials: Mapping[str, DataFrame], estimates: DataFrame) -> Report:
        from . import report

        return report.build(self, trials, estimates)
