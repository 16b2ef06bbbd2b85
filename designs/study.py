"""The one shape that every study has: stages that make trial rows, then estimates from the rows."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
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
SHARED_VERSION = 2
"""The version of the analysis code that users' own studies build on, such as `MeasuredStudy`."""


@dataclass(frozen=True)
class Artifact:
    """What a stage fits for later stages: a calibration, a probe or a chosen setting.

    Attributes:
        tensors: By name. Later stages get them on the CPU.
        data: Anything that JSON can hold.

    Example:
        >>> fitted = designs.Artifact({"direction": torch.ones(8)}, {"layer": 10})
        >>> fitted.data["layer"]
        10
    """

    tensors: Mapping[str, Tensor] = field(default_factory=dict)
    data: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Stage:
    """Items, and how a batch of them becomes trial rows.

    Attributes:
        name: What its rows and its artifact are known by.
        items: Plain data, such as episodes.
        rows: `rows(model, batch, artifacts)` gets the artifacts of the earlier stages by name. An
            item's rows must not depend on which other items share its batch. A row is a flat dict
            of numbers, strings, None and lists of these.
        fit: `fit(rows, artifacts)` gets all of the stage's rows.
        batch_size: The most items in a batch on a CPU.
        selects: Whether its fit decides which items later stages keep. A forecast then runs all
            of it.
        looks: Rising numbers of items, of which the last is all of them. `wanted` is asked again
            after each.
        wanted: Whether the stage should start or go on, given each stage's rows so far. The items
            that it skips have no rows. By default all items run.
        cost: The work of one item, in any unit. If every stage states it, a run shows the time
            that is left in all.

    Example:
        >>> def rows(model, batch, artifacts):
        ...     return [{"episode": text, "tokens": len(model.encode(text))} for text in batch]
        >>> stage = designs.Stage("main", ["Monday", "Monday, Tuesday"], rows)
        >>> stage.rows(model, stage.items[:1], {})
        [{'episode': 'Monday', 'tokens': 1}]
    """

    name: str
    items: Sequence[Any]
    rows: Callable[[Model, Sequence[Any], Mapping[str, Artifact]], list[dict[str, Any]]]
    fit: Callable[[DataFrame, Mapping[str, Artifact]], Artifact] | None = None
    batch_size: int = 16
    selects: bool = False
    looks: Sequence[int] = ()
    wanted: Callable[[Mapping[str, DataFrame]], bool] | None = None
    cost: float = 0.0


@dataclass(frozen=True)
class Section:
    """A part of a report. All of its text is plain text.

    Attributes:
        title: Its heading.
        text: Paragraphs, with empty lines between them.
        figure: Shown under the text.
        table: Shown under the figure.
        transcript: Pairs of speaker and words.
        name: What a `Cell` or other code finds it by, if not its title.
        unit: The unit of the table's numbers, where its columns are not measures.

    Example:
        >>> said = [("user", "What is the code?"), ("assistant", "412")]
        >>> section = designs.Section("A sample", "The first episode.", transcript=said)
    """

    title: str
    text: str = ""
    figure: Figure | None = None
    table: DataFrame | None = None
    transcript: Sequence[tuple[str, str]] = ()
    name: str = ""
    unit: str = ""


@dataclass(frozen=True)
class Cell:
    """An entry of a report's matrix.

    Attributes:
        text: Its verdict or value.
        detail: Smaller words under the text.
        section: The name of the section that it leads to, or the title of one without a name.
        tone: Its colour: "good", "bad", "open" or "none".

    Example:
        >>> cell = designs.Cell("passes", "right in 96%", section="A sample", tone="good")
        >>> matrix = pd.DataFrame({"accuracy": [cell]}, index=["plain"])
    """

    text: str
    detail: str = ""
    section: str = ""
    tone: Literal["good", "bad", "open", "none"] = "none"


@dataclass(frozen=True)
class Report:
    """What a run found, ready for a page or a terminal.

    Attributes:
        finding: The result in a sentence.
        gates: The validity gates, with the columns `gate, value, threshold, passed`.
        measures: The measures that the summary table shows.
        sections: What follows the summary.
        legend: What the summary's measures mean.
        matrix: Cells that open the report, under the frame's own row and column labels.
        tables: Further results, each written to the run folder as `NAME.csv`.
        breaches: The protocol's own thresholds that the run missed. Any makes the command fail.
        labels: Plain words for the names of measures and gates, wherever a table shows them.
        units: The unit of each, as in `Measure`.
        incomparable: The measures whose figure in the column `paper` is not shown beside ours.

    Example:
        >>> gate = {"gate": "accuracy", "value": 0.96, "threshold": 0.9, "passed": True}
        >>> report = designs.Report("The model repeats the code.", pd.DataFrame([gate]))
    """

    finding: str
    gates: DataFrame
    measures: Sequence[str] = ()
    sections: Sequence[Section] = ()
    legend: str = ""
    matrix: DataFrame | None = None
    tables: Mapping[str, DataFrame] = field(default_factory=dict)
    breaches: Sequence[str] = ()
    labels: Mapping[str, str] = field(default_factory=dict)
    units: Mapping[str, str] = field(default_factory=dict)
    incomparable: Collection[str] = ()


@dataclass(frozen=True)
class Sheet:
    """Generated texts, shuffled and blinded, for someone outside to label.

    Attributes:
        texts: The columns `id` and `text`. The same trials always give the same ids.
        codebook: Each label's name, and when a text deserves it.

    Example:
        >>> texts = pd.DataFrame({"id": ["a1"], "text": ["Something feels odd."]})
        >>> sheet = designs.Sheet(texts, {"unusual": "The text calls something unusual."})
    """

    texts: DataFrame
    codebook: Mapping[str, str]


@dataclass(frozen=True)
class Choice:
    """What a pilot chose for the confirmatory run.

    Attributes:
        settings: Those that replace the piloted protocol's own. Plain data, without None.
        n: The number of episodes.
        proceed: Whether the pilot met its own conditions for going on.
        reason: What was chosen and why, in a few sentences.

    Example:
        >>> choice = designs.Choice({"digits": 4}, 96, True, "Four digits leave room to fall.")
    """

    settings: Mapping[str, Any]
    n: int
    proceed: bool
    reason: str


class Study(BaseModel, ABC):
    """A study. The fields of a subclass are the settings that a protocol file may give.

    Attributes:
        study_version: The version of its method. Raise it when the study computes other rows or
            results than before. Finished runs of another version then keep the results that they
            stored, and unfinished ones cannot be resumed.
        reads_replies: Whether it reads answers straight after the assistant's header. A run then
            turns the model's thinking off, or stops if it cannot.

    Example:
        >>> class Days(designs.Study):
        ...     def stages(self, n, seed):
        ...         return [designs.Stage("main", [f"Day {k}" for k in range(n)], self.rows)]
        ...
        ...     def rows(self, model, batch, artifacts):
        ...         return [{"tokens": len(model.encode(text))} for text in batch]
        ...
        ...     def estimates(self, trials):
        ...         found = vars(stats.mean(trials["main"]["tokens"]))
        ...         return pd.DataFrame([{"condition": "all", "measure": "tokens", **found}])
        ...
        ...     def report(self, trials, estimates):
        ...         gates = pd.DataFrame(columns=["gate", "value", "threshold", "passed"])
        ...         return designs.Report(f"A day takes {estimates.estimate[0]:g} tokens.", gates)
        >>> experiments.run(Days(), model=model, n=8, progress=False).report.finding
        'A day takes 2 tokens.'
    """

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    study_version: ClassVar[int] = 1
    reads_replies: ClassVar[bool] = False

    @abstractmethod
    def stages(self, n: int, seed: int) -> Sequence[Stage]:
        """The stages of a run, in order. The same arguments give the same items.

        Args:
            n: The number of episodes.
            seed: What the items are drawn from.
        """

    @abstractmethod
    def estimates(self, trials: Mapping[str, DataFrame]) -> DataFrame:
        """Estimates from each stage's rows, without the model.

        The columns are `condition, measure, estimate, low, high, n, note`, then any others. What
        is undefined is NaN, with the reason in `note`.

        Args:
            trials: Each stage's rows.
        """

    @abstractmethod
    def report(self, trials: Mapping[str, DataFrame], estimates: DataFrame) -> Report:
        """The finding, gates, figures and samples, without the model.

        Args:
            trials: Each stage's rows.
            estimates: What `estimates` gave for them.
        """

    def cautions(self) -> Sequence[str]:
        """Settings that are allowed but look like a slip, told before a run and in its report."""
        return ()

    def modules(self) -> Sequence[str]:
        """The user's own modules that `stages` imports. They may lie beside the protocol."""
        return ()

    def other_models(self) -> Mapping[str, str]:
        """The hub name or folder of each model that the study loads for itself, by its role."""
        return {}

    def pooled(self, trials: Mapping[int, Mapping[str, DataFrame]]) -> Mapping[str, DataFrame]:
        """Several seeds' rows as those of one run. A study that overrides this gets `--seeds`.

        Args:
            trials: By seed, each stage's rows.
        """
        raise BridgelensError(
            f"The study {type(self).__name__} cannot pool seeds. Run each with --seed, and set "
            "them side by side with `bridgelens compare`."
        )

    def differences(
        self, first: Mapping[str, DataFrame], second: Mapping[str, DataFrame]
    ) -> DataFrame | None:
        """Paired tests between two models that ran the same items, or None if the study has none.

        The result has the columns of `estimates` and a two-sided `p`, for first less second.

        Args:
            first: Each stage's rows on one model.
            second: Those on the other.
        """
        return None

    # A study that takes the user's own items has a setting `items` and overrides the next two.

    @classmethod
    def items_from(cls, table: DataFrame) -> list[dict[str, Any]]:
        """The setting `items`, from a file of the user's.

        To have malformed rows left out, raise a `BridgelensError` with "line 7: why" for each, on
        lines of their own. To have the other columns listed, name yours in `table.attrs["read"]`.

        Args:
            table: Its cells as text, with each row's line as the index.
        """
        raise BridgelensError(f"The study {cls.__name__} takes no file of items.")

    def item_count(self) -> int | None:
        """The `n` of a run on the user's items if none is asked for. None keeps the protocol's."""
        return None

    # A study that has open text to label overrides the next two methods.

    def blinded(self, trials: Mapping[str, DataFrame]) -> Sheet:
        """The run's open text, with everything that would give away its condition taken out.

        Args:
            trials: Each stage's rows.
        """
        raise BridgelensError(f"The study {type(self).__name__} has no open text to label.")

    def unblinded(self, trials: Mapping[str, DataFrame], labels: DataFrame) -> DataFrame:
        """Estimates from outside labels, and their agreement with the study's own coding.

        The result has the columns of `estimates`.

        Args:
            trials: Each stage's rows.
            labels: The column `id` and one for each label used, with cells as the file had them.
        """
        raise BridgelensError(f"The study {type(self).__name__} has no open text to label.")

    # A study that can choose its own settings on a new model overrides the next two.

    def pilot(self) -> tuple[Study, int]:
        """This study with the settings that make it its own pilot, and that run's default `n`."""
        raise BridgelensError(f"The study {type(self).__name__} has no pilot.")

    def choice(self, trials: Mapping[str, DataFrame]) -> Choice:
        """What a finished pilot chose. Call it on the study that `pilot` returned.

        Args:
            trials: Each stage's rows.
        """
        raise BridgelensError(f"The study {type(self).__name__} has no pilot.")


def require_chat(model: Model) -> None:
    if not model.template.exists:
        raise BridgelensError(
            f"{model.name} has no chat template, and this study is a conversation. Name a "
            "chat model, such as HuggingFaceTB/SmolLM2-360M-Instruct."
        )
