"""The study's settings and stages. Heavy libraries are imported when a method needs them."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Annotated

from pydantic import Field

from ..linked.episodes import draw
from ..linked.limits import Limits
from ..settings import Count, Share, Strength
from ..study import Report, Stage, Study

if TYPE_CHECKING:
    from pandas import DataFrame


class Localize(Study):
    """Narrows a memory link to layers, heads and spans, and probes for what it brings in.

    Attributes:
        weight: Of the partner's memory.
        bands: Runs of consecutive layers, as equal as the depth allows.
        head_share: How many of the best band's heads are chosen: at least one, and never all.
        search: Episodes to choose bands on, and as many others for heads. A smaller run has its own
            size.
        left_out: Whether to try the link without each part, as well as each part alone.
        report_tokens: The length of an open report.
        ranked: How many heads to cut, of all layers' heads ranked by the gradient of claiming in
            their weights. With 0 there is no ranking, and the setting is no part of a run's hash.
        limits: The thresholds of the validity gates.
    """

    study_version = 3
    reads_replies = True

    weight: Strength = 2.0
    bands: Annotated[Count, Field(ge=2)] = 4
    head_share: Annotated[Share, Field(lt=1)] = 1 / 3
    search: Annotated[Count, Field(ge=4)] = 24
    left_out: bool = True
    report_tokens: Count = 24
    ranked: Annotated[int, Field(ge=0, strict=True, exclude_if=operator.not_)] = 0
    limits: Limits = Limits()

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
