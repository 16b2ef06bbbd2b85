"""The study's settings, and the predictions that they choose from."""

from __future__ import annotations

import tomllib
from pathlib import Path
from typing import Annotated, Literal, get_args

from pydantic import Field, field_validator

from ..analysis.contrasts import Contrast
from ..analysis.measured import MeasuredStudy
from ..linked.config import Limits
from ..linked.episodes import N_NAMES
from ..settings import Count, Settings, Strength, once_each

Name = Literal[
    "position", "header", "layout", "robin", "deletion", "loop", "numbers", "reports", "agents"
]


class _Expected(Contrast):
    family: str = "predictions"


class Prediction(Settings):
    """An entry of predictions.toml."""

    title: str
    statement: str
    method: str
    conditions: tuple[str, ...]
    """The first is the baseline, which has no link."""
    questions: tuple[str, ...]
    """The first is the one that the prediction is about."""
    contrasts: tuple[_Expected, ...]


_TABLES = tomllib.loads(Path(__file__).with_name("predictions.toml").read_text(encoding="utf-8"))
PREDICTIONS = {name: Prediction(**_TABLES[name]) for name in get_args(Name)}


class PredictionsConfig(MeasuredStudy):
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

    @property
    def _questions(self) -> dict[str, list[str]]:
        """The questions that the predictions need in each condition, each once."""
        found: dict[str, dict[str, None]] = {}
        for prediction in map(PREDICTIONS.__getitem__, self.predictions):
            for condition in prediction.conditions:
                needed = ("rule",) if condition == "table-alone" else prediction.questions
                found.setdefault(condition, {}).update(dict.fromkeys(needed))
        return {condition: list(questions) for condition, questions in found.items()}
