"""The one shape that every study has: stages that make trial rows, then estimates from the rows."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel, ConfigDict

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from pandas import DataFrame
    from torch import Tensor

    from bridgelens import Model


@dataclass(frozen=True)
class Artifact:
    """What a stage fits for later stages: a calibration, a probe or a chosen setting."""

    tensors: Mapping[str, Tensor] = field(default_factory=dict)
    data: Mapping[str, Any] = field(default_factory=dict)
    """Anything that JSON can hold."""


@dataclass(frozen=True)
class Stage:
    """Items, and how a batch of them becomes trial rows.

    `rows(model, batch, artifacts)` gets the artifacts of the earlier stages by stage name. An
    item's rows must not depend on which other items share its batch. A row is a flat dict of
    numbers, strings, None and lists of these. `fit(rows, artifacts)` gets all of the stage's rows.
    """

    name: str
    items: Sequence[Any]
    rows: Callable[[Model, Sequence[Any], Mapping[str, Artifact]], list[dict[str, Any]]]
    fit: Callable[[DataFrame, Mapping[str, Artifact]], Artifact] | None = None
    batch_size: int = 16


@dataclass(frozen=True)
class Section:
    """A titled part of a report. All of its text is plain text."""

    title: str
    text: str = ""
    figure: Figure | None = None
    table: DataFrame | None = None
    transcript: Sequence[tuple[str, str]] = ()
    """Pairs of speaker and words."""


@dataclass(frozen=True)
class Report:
    """What a run found, ready for a page or a terminal."""

    finding: str
    """The result in a sentence."""
    gates: DataFrame
    """The validity gates, with the columns `gate, value, threshold, passed`."""
    measures: Sequence[str] = ()
    """The measures that the summary table shows."""
    sections: Sequence[Section] = ()


class Study(BaseModel, ABC):
    """A study. The fields of a subclass are the settings that a protocol file may give."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    @abstractmethod
    def stages(self, n: int, seed: int) -> Sequence[Stage]:
        """The stages of a run of `n` episodes, in order. The same arguments give the same items."""

    @abstractmethod
    def estimates(self, trials: Mapping[str, DataFrame]) -> DataFrame:
        """Estimates from each stage's rows, without the model.

        The columns are `condition, measure, estimate, low, high, n, note`, then any others. What
        is undefined is NaN, with the reason in `note`.
        """

    @abstractmethod
    def report(self, trials: Mapping[str, DataFrame], estimates: DataFrame) -> Report:
        """The finding, gates, figures and samples, without the model."""
