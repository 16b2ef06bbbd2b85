"""The study's settings."""

from __future__ import annotations

from typing import Annotated

from pydantic import Field, field_validator

from ..linked.episodes import N_NAMES
from ..linked.limits import Limits
from ..settings import Count, Strength, once_each
from ..study import Study
from .plan import PREDICTIONS, Name


class PredictionsConfig(Study):
    """The settings of `Predictions`.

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
