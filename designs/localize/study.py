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

    from .analysis import LocalizeAnalysis


class Localize(LocalizeConfig):
    """Narrows a memory link to layers, heads and spans, and probes for what it brings in.

    Its settings are the fields of `LocalizeConfig`.

    Example:
        >>> [stage.name for stage in designs.Localize(ranked=8).stages(48, seed=0)]
        ['gradients', 'cuts', 'layers', 'heads', 'episodes']
    """

    study_version = 4

    def stages(self, n: int, seed: int) -> Sequence[Stage]:
        from . import analysis, trials

        size = min(self.search, max(n, 4))
        stage = partial(Stage, batch_size=24)
        layers, heads = (draw(size, seed, pool) for pool in ("strength", "signal"))
        best_heads = partial(analysis.best_heads, self.head_share)
        cuts = partial(analysis.choose_cuts, self.ranked, seed)
        ranked = [
            stage("gradients", heads, partial(trials.gradient_rows, self), cuts),
            stage("cuts", draw(n, seed), partial(trials.cut_rows, self)),
        ]
        return [
            *(ranked if self.ranked else ()),
            stage("layers", layers, partial(trials.layer_rows, self), analysis.best_bands),
            stage("heads", heads, partial(trials.head_rows, self), best_heads),
            stage("episodes", draw(n, seed), partial(trials.episode_rows, self)),
        ]

    def analyse(self, trials: Mapping[str, DataFrame]) -> LocalizeAnalysis:
        from .analysis import LocalizeAnalysis

        return LocalizeAnalysis(self, trials)

    def report(self, trials: Mapping[str, DataFrame], estimates: DataFrame) -> Report:
        from . import report

        return report.build(self.analyse(trials), estimates)
