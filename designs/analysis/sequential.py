"""Tests that look at their cases a few times, and stop once the answer is known.

A test's error rate is divided among its looks. The bounds at every look therefore hold together,
and the interval that a test stops with is valid whichever look that is.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from pandas import DataFrame

from ..study import Stage
from .base import Analysis
from .effects import Effect
from .gates import Gate
from .pooling import by_seed

LEVEL = 0.025
"""How often a study with one question may answer it wrongly in one direction, over all looks."""


class SequentialAnalysis(Analysis, ABC):
    """The analysis of a run whose tests may stop early.

    Attributes:
        size: The `n` of the run.
        n_looks: At how many sample sizes a test may stop.
        needed_gates: The gates whose failure leaves the whole run without a verdict.
    """

    size: int
    n_looks: int
    needed_gates: Sequence[Gate] = ()

    def guards(self, measure: str, *conditions: str) -> Iterable[Gate]:
        """Each condition has its own verdict, so another condition's gate does not count."""
        return [gate for gate in self.gates if gate.condition in ("", *conditions)]

    @abstractmethod
    def deciding_effects(self) -> Mapping[tuple[str, str], Effect]:
        """The effects on which verdicts rest, by condition and name. Cases are their index."""

    def needed_sizes(self) -> dict[str, float]:
        """The `n` at which each test has 80% power at twice its smallest effect."""
        return {
            f"{name} of {condition}": effect.needed(LEVEL) * self.size
            for (condition, name), effect in self.deciding_effects().items()
        }


def looks(most: int) -> list[int]:
    """The numbers of cases at which a test looks: 24, 48, 72, then twice as many each time."""
    sizes = [24, 48, 72]
    while sizes[-1] < most:
        sizes.append(2 * sizes[-1])
    return [*(size for size in sizes if size < most), most]


def alpha_at(size: int, sizes: Sequence[int]) -> float:
    """A look's share of the error rate. A small sample may miss a long tail, and so gets less."""
    return size / sum(sizes)


def with_looks(
    stage: Stage, stop_early: bool, wanted: Callable[[Mapping[str, DataFrame]], bool]
) -> Stage:
    """The stage, run a look at a time for as long as it is `wanted`.

    Its rows gain the column `looks`, from which `level_at` later works out the error rate.
    """
    sizes = looks(len(stage.items)) if stop_early else [len(stage.items)]
    return replace(stage, rows=partial(_add_looks, stage.rows, sizes), looks=sizes, wanted=wanted)


def _add_looks(rows: Callable[..., Any], sizes: list[int], *batch: Any) -> list[dict[str, Any]]:
    return [row | {"looks": sizes} for row in rows(*batch)]


def level_at(rows: DataFrame, count: Callable[[DataFrame], int]) -> float:
    """The error rate of the look that a stage from `with_looks` has reached.

    Pooled seeds get the lowest of their rates.

    Args:
        rows: The stage's rows.
        count: How many cases were run to make the rows of one seed.
    """
    sizes, cases = rows["looks"].iloc[0], min(map(count, by_seed(rows)))
    return LEVEL * alpha_at(min(size for size in sizes if size >= cases), sizes)


def how_far(rows: DataFrame, used: int, unit: str) -> str:
    """Sentences on how many cases a stage with looks ran, and what that means for intervals."""
    sizes = rows["looks"].iloc[0]
    if len(sizes) == 1:
        return ""
    stopped = f"The run stopped after {used} of at most {sizes[-1]} {unit}. "
    wider = "The verdict's interval allows for stopping early, and so is wider than the tables'."
    return stopped + wider if used < sizes[-1] and "pooled_seed" not in rows else wider
