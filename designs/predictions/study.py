"""The study's settings and its one stage. Heavy libraries are imported when a method needs them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Annotated

from pydantic import Field, field_validator

from ..linked.episodes import N_NAMES, draw
from ..linked.limits import Limits
from ..settings import Count, Strength, once_each
from ..study import Report, Stage, Study
from .plan import PREDICTIONS, Name

if TYPE_CHECKING:
    from pandas import DataFrame


class Predictions(Study):
    """Manipulations for which the paper's account of claiming makes a prediction.

    Attributes:
        predictions: Those to test, by name.
        weight: Of the partner's fixed memory. `numbers` and `agents` weigh every memory alike.
        live_weight: Of everything that a copy reads of the other in `loop`.
        gain: The size of the concept in `reports`, as a share of the residual's.
        agents: The receiver and its partners, in `agents`.
        reflection_tokens: The length of a reflection.
        report_tokens: The length of an open report.
        limits: The thresholds of the validity gates.
    """

    study_version = 2
    reads_replies = True

    predictions: Annotated[tuple[Name, ...], Field(min_length=1)] = tuple(PREDICTIONS)
    weight: Strength = 2.0
    live_weight: Strength = 0.5
    gain: Strength = 0.3
    agents: Annotated[int, Field(ge=3, le=N_NAMES, strict=True)] = 3
    reflection_tokens: Annotated[Count, Field(ge=2)] = 16
    report_tokens: Count = 32
    limits: Limits = Limits()

    @field_validator("predictions")
    @classmethod
    def _once_each(cls, names: tuple[Name, ...]) -> tuple[Name, ...]:
        once_each(names)
        return names

    def stages(self, n: int, seed: int) -> Sequence[Stage]:
        from . import trials

        return [Stage("episodes", draw(n, seed), partial(trials.rows, self), batch_size=24)]

    def estimates(self, trials: Mapping[str, DataFrame]) -> DataFrame:
        from . import analysis

        return analysis.estimates(self, trials["episodes"])

    def report(self, trials: Mapping[str, DataFrame], estimates: DataFrame) -> Report:
        from . import report

        return report.build(self, trials["episodes"], estimates)
