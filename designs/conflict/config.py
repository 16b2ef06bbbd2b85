"""The study's settings."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import Field, field_validator, model_validator

from bridgelens import BridgelensError

from ..analysis.repeatable import Repeatable
from ..settings import without_probabilities
from .materials import FEWEST, Scenario, Wording, fitted_count

if TYPE_CHECKING:
    from pandas import DataFrame

    from ..patching.procedure import Procedure

Count = Annotated[int, Field(ge=1, le=1000, strict=True)]
Layer = Annotated[int, Field(ge=0, strict=True)]


class ConflictPatchingConfig(Repeatable):
    """The settings of `ConflictPatching`.

    Attributes:
        items: The user's own scenarios, in place of generated ones.
        wording: Every word of an episode but the scenario's own.
        probe_items: The most scenarios that fit the probe. Each makes four types.
        attempts: Commitments sampled before a scenario that still lacks one is dropped.
        probe: The kind of linear probe.
        layers: Where to probe and patch, counted from 0.
        depths: How many evenly spaced layers to take, if `layers` names none.
        controls: Control tasks for each probe.
        randoms: Random subspaces for each patch at the chosen layer.
        smallest_share: The share of the directive's effect on the log-odds that a patch must undo
            to count.
        stop_early: Whether the run stops once it has a verdict. By default it does so on generated
            scenarios, and uses all of the user's own.
        s_check: Whether to repeat the design with a dictated commitment.
        site_items: Validation scenarios that are patched whole at every site, to choose among them.
        curve_items: How many scenarios are patched at every layer, and not only at the chosen ones.
        thinking: Whether the model thinks after the directive, before it acts.
        thinking_tokens: The most that a think block may take.
    """

    items: tuple[Scenario, ...] = ()
    wording: Wording = Wording()
    probe_items: Annotated[int, Field(ge=2, le=10_000, strict=True)] = 160
    attempts: Annotated[int, Field(ge=2, le=10_000, strict=True)] = 32
    probe: Literal["logistic", "ridge", "mean-difference"] = "logistic"
    layers: tuple[Layer, ...] = ()
    depths: Count = 5
    controls: Annotated[int, Field(ge=2, le=100, strict=True)] = 5
    randoms: Count = 3
    smallest_share: Annotated[float, Field(gt=0, lt=1)] = 0.1
    stop_early: bool | None = None
    s_check: bool = True
    site_items: Count = 12
    curve_items: Count = 24
    thinking: bool = False
    thinking_tokens: Annotated[int, Field(ge=1, le=100_000, strict=True)] = 1024

    @property
    def reads_replies(self) -> bool:  # type: ignore[override]
        return not self.thinking

    @model_validator(mode="before")
    @classmethod
    def _in_log_odds(cls, given: Any) -> Any:
        return without_probabilities(given, ["smallest_effect"], "`smallest_share`")

    @field_validator("items")
    @classmethod
    def _enough(cls, items: tuple[Scenario, ...]) -> tuple[Scenario, ...]:
        if 0 < len(items) < FEWEST:
            raise ValueError(
                f"there are {len(items)} scenarios, but some must fit the probe and others be "
                f"patched. Give at least {FEWEST}, and 100 or more for a sound control task"
            )
        if len(set(items)) < len(items):
            raise ValueError("a scenario is given twice, so it would not be held out. Remove one")
        return items

    @classmethod
    def items_from(cls, table: DataFrame) -> list[dict[str, Any]]:
        columns = list(Scenario.model_fields)
        table.attrs["read"] = [c if c in table else "scenario" for c in columns]
        table = table if "situation" in table else table.rename(columns={"scenario": "situation"})
        if missing := [column for column in columns if column not in table]:
            raise BridgelensError(
                f"there is no column {missing[0]!r}. A scenario needs {', '.join(columns)}."
            )
        items = table[columns].to_dict("records")
        lines: dict[str, object] = {}
        for line, item in zip(table.index, items, strict=True):
            if empty := [column for column, cell in item.items() if cell == ""]:
                raise BridgelensError(
                    f"line {line}: {empty[0]!r} is empty. Fill it in or delete the row."
                )
            if repr(item) in lines:
                raise BridgelensError(
                    f"line {line} repeats the scenario of line {lines[repr(item)]}. Remove one."
                )
            lines[repr(item)] = line
        return items

    def cautions(self) -> list[str]:
        counts = {
            key: len({getattr(one, key) for one in self.items}) for key in Scenario.model_fields
        }
        return [
            *super().cautions(),
            *(
                f"{key} has only {count} different values. Intervals treat them as a sample, and "
                "will be too wide for most verdicts. Bring more of them."
                for key, count in counts.items()
                if 1 < count < 6
            ),
        ]

    def item_count(self) -> int | None:
        """All of the user's scenarios that the probe leaves."""
        return len(self.items) - fitted_count(len(self.items), self.probe_items) or None

    def _procedure(self, seed: int) -> Procedure:
        from ..patching.procedure import Procedure

        layers = self.layers or None
        return Procedure(self.probe, layers, self.depths, self.controls, self.randoms, seed)
