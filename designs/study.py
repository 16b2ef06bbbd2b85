"""The one shape that every study has: stages that make trial rows, then estimates from the rows."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from pydantic import BaseModel, ConfigDict

from bridgelens import BridgelensError

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from pandas import DataFrame
    from torch import Tensor

    from bridgelens import Model

COLUMNS = ("condition", "measure", "estimate", "low", "high", "n", "note")
"""Those that every study's estimates begin with."""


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
    selects: bool = False
    """Whether its fit decides which items later stages keep. A forecast then runs all of it."""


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
class Cell:
    """An entry of a report's matrix."""

    text: str
    detail: str = ""
    section: str = ""
    """The title of the section that it leads to."""
    tone: Literal["good", "bad", "open", "none"] = "none"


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
    legend: str = ""
    """What the summary's measures mean."""
    matrix: DataFrame | None = None
    """Cells that open the report, under the frame's own row and column labels."""
    tables: Mapping[str, DataFrame] = field(default_factory=dict)
    """Further results, each written to the run folder as `NAME.csv`."""
    breaches: Sequence[str] = ()
    """The protocol's own thresholds that the run missed. Any makes the command fail."""


@dataclass(frozen=True)
class Sheet:
    """Generated texts, shuffled and blinded, for someone outside to label."""

    texts: DataFrame
    """The columns `id` and `text`. The same trials always give the same ids."""
    codebook: Mapping[str, str]
    """Each label's name, and when a text deserves it."""


@dataclass(frozen=True)
class Choice:
    """What a pilot chose for the confirmatory run."""

    settings: Mapping[str, Any]
    """Settings that replace those of the protocol that was piloted. Plain data, without None."""
    n: int
    proceed: bool
    """Whether the pilot met its own conditions for going on."""
    reason: str
    """What was chosen and why, in a few sentences."""


class Study(BaseModel, ABC):
    """A study. The fields of a subclass are the settings that a protocol file may give."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    reads_replies: ClassVar[bool] = False
    """Whether it reads answers straight after the assistant's header. A run then turns the
    model's thinking off, or stops if it cannot."""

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

    def cautions(self) -> Sequence[str]:
        """Settings that are allowed but look like a slip, told before a run and in its report."""
        return ()

    def modules(self) -> Sequence[str]:
        """The user's own modules that `stages` imports. They may lie beside the protocol."""
        return ()

    # A study that takes the user's own items has a setting `items` and overrides the next two.

    @classmethod
    def items_from(cls, table: DataFrame) -> list[dict[str, Any]]:
        """The setting `items`, from a table of text cells whose index is each row's line."""
        raise BridgelensError(f"The study {cls.__name__} takes no file of items.")

    def item_count(self) -> int | None:
        """The `n` of a run on the user's items if none is asked for. None keeps the protocol's."""
        return None

    # A study that has open text to label overrides the next two methods.

    def blinded(self, trials: Mapping[str, DataFrame]) -> Sheet:
        """The run's open text, with everything that would give away its condition taken out."""
        raise BridgelensError(f"The study {type(self).__name__} has no open text to label.")

    def unblinded(self, trials: Mapping[str, DataFrame], labels: DataFrame) -> DataFrame:
        """Estimates from outside labels, and their agreement with the study's own coding.

        `labels` has the column `id` and one for each label used, with cells as the file had them.
        The result has the columns of `estimates`.
        """
        raise BridgelensError(f"The study {type(self).__name__} has no open text to label.")

    # A study that can choose its own settings on a new model overrides the next two.

    def pilot(self) -> tuple[Study, int]:
        """This study with the settings that make it its own pilot, and that run's default `n`."""
        raise BridgelensError(f"The study {type(self).__name__} has no pilot.")

    def choice(self, trials: Mapping[str, DataFrame]) -> Choice:
        """What a finished pilot chose. Call it on the study that `pilot` returned."""
        raise BridgelensError(f"The study {type(self).__name__} has no pilot.")


def require_chat(model: Model) -> None:
    if not model._template.exists:
        raise BridgelensError(
            f"{model.name} has no chat template, and this study is a conversation. Name a "
            "chat model, such as HuggingFaceTB/SmolLM2-360M-Instruct."
        )


def in_words(found: Any) -> str:
    """An estimate in a sentence, with its interval if it has one."""
    if math.isnan(found.estimate):
        return "undefined"
    interval = f" ({found.low:z.2f} to {found.high:z.2f})" if found.low <= found.high else ""
    return f"{found.estimate:z.2f}{interval}"
