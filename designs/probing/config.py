"""The study's settings."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal

from pydantic import Field, model_validator

from ..study import Study

BY_TOKEN = ("attention", "rolling")
"""The probes that read every token of an example."""


class ProbingConfig(Study):
    """The settings of `Probing`.

    Attributes:
        examples: Left out of the protocol. A run holds them as rows, and their hash.
        source: Where the examples came from, in which encoding, and which columns gave what.
        notes: What else there is to know about how they were read.
        examples_hash: Tells two data sets of one name and size apart.
        columns: The file's column for each role, such as `span`.
        form: Whether the examples are whole texts, whole chats, or parts of either.
        files: The names of the training file and of any test files.
        positive: The class to detect. Of two, it is by default the second in sorted order.
        keep_spaces: Whether the texts kept the spaces around them.
        task: Whether labels are classes or amounts.
        sites: Where to probe.
        probes: The kinds of probe. The first gives the finding.
        pool: What the probes that read one row for each example get of its tokens.
        controls: The number of control tasks.
        baselines: Whether to fit the text alone and a model with random weights, and to measure
            description length.
        erase: How many random edits the concept's erasure is set against. 0 erases nothing.
    """

    examples: Sequence[Any] = Field((), exclude=True, repr=False)
    source: str = ""
    notes: tuple[str, ...] = ()
    examples_hash: str = ""
    columns: dict[str, str] = Field(default_factory=dict)
    form: str = ""
    files: tuple[str, ...] = ()
    positive: str | None = None
    keep_spaces: bool = False
    task: Literal["classification", "regression"] = "classification"
    sites: tuple[str, ...] = Field(("hook_embed", "blocks.*.hook_resid_post"), min_length=1)
    probes: tuple[
        Literal["logistic", "ridge", "mean-difference", "mlp", "attention", "rolling"], ...
    ] = Field(("logistic", "mlp"), min_length=1)
    pool: Literal["last", "first", "mean", "max"] = "last"
    controls: int = Field(3, ge=1, le=100)
    baselines: bool = True
    erase: int = Field(5, ge=0, le=100)

    @model_validator(mode="after")
    def _coherent(self) -> ProbingConfig:
        if self.task == "regression" and set(self.probes) != {"ridge"}:
            raise ValueError("regression has one probe, ridge. Or give --task classification")
        if self.erase == 1:
            raise ValueError("erase needs 2 random edits or more, or 0 to leave it out")
        return self

    def cautions(self) -> Sequence[str]:
        return self.notes
