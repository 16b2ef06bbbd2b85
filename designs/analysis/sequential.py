"""Tests that look at their cases a few times, and stop once the answer is known.

A test's error rate is divided among its looks. The bounds at every look therefore hold together,
and the interval that a test stops with is valid whichever look that is.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from math import isnan
from typing import Any

from pandas import DataFrame

from bridgelens.stats import Estimate

from ..study import Stage
from .effects import Effect
from .gates import Gate
from .measures import in_words
from .pooling import by_seed
from .verdicts import UNTESTABLE

SUPPORTED, BORDERLINE, OPEN, UNDERMINED = "supported", "borderline", "not established", "undermined"
_WEAKEST_FIRST = (UNDERMINED, OPEN, BORDERLINE, SUPPORTED)
SIDES = {
    SUPPORTED: "above",
    UNDERMINED: "below",
    BORDERLINE: "close to",
    OPEN: "not shown to be above or below",
}
LEVEL = 0.025
"""How often a study with one question may answer it wrongly in one direction, over all looks."""


def looks(most: int) -> list[int]:
    """The numbers of cases at which a test looks: 24, 48, 72, then twice as many each time."""
    sizes = [24, 48, 72]
    while sizes[-1] < most:
        sizes.append(2 * sizes[-1])
    return [*(size for size in sizes if size < most), most]


@dataclass(frozen=True)
class Judged:
    """A contrast at one look, with its bounds."""

    effect: Effect
    found: Estimate

    @property
    def verdict(self) -> str:
        low, high, smallest = self.found.low, self.found.high, self.effect.smallest
        if low > smallest:
            return SUPPORTED
        if high < smallest:
            return UNDERMINED
        return BORDERLINE if low >= smallest / 2 and high <= 1.5 * smallest else OPEN

    def in_words(self) -> str:
        """Its value and where that lies, as in "0.31 (0.22 to 0.40), above 0.1"."""
        if isnan(self.found.low):
            return f"{in_words(self.found)} ({self.found.note.removeprefix('no interval: ')})"
        return f"{in_words(self.found)}, {SIDES[self.verdict]} {self.effect.smallest:g}"


def alpha_at(size: int, sizes: Sequence[int]) -> float:
    """A look's share of the error rate. A small sample may miss a long tail, and so gets less."""
    return size / sum(sizes)


def judge_look(effect: Effect, level: float, n_tests: int = 1) -> Judged:
    """A contrast at one look.

    Args:
        effect: The contrast, on the cases so far.
        level: How often a verdict at this look may be wrong in one direction.
        n_tests: How many contrasts decide together. Support takes all of them, so that needs no
            correction. Any one can undermine, so their upper bounds share the level.
    """
    return Judged(effect, effect.bounded(level, level / n_tests))


def weakest(contrasts: Sequence[Judged]) -> Judged:
    """The contrast that decides for all, and whose verdict is therefore theirs."""

    def strength(one: Judged) -> tuple[int, float]:
        bound = one.found.high if one.verdict == UNDERMINED else one.found.low
        return _WEAKEST_FIRST.index(one.verdict), 0 if isnan(bound) else bound / one.effect.smallest

    return min(contrasts, key=strength)


def stopping(
    stage: Stage, stop_early: bool, wanted: Callable[[Mapping[str, DataFrame]], bool]
) -> Stage:
    """The stage, run a look at a time for as long as it is `wanted`.

    Its rows gain the column `looks`, from which `level_at` later works out the error rate.
    """
    sizes = looks(len(stage.items)) if stop_early else [len(stage.items)]
    return replace(stage, rows=partial(_with_looks, stage.rows, sizes), looks=sizes, wanted=wanted)


def _with_looks(rows: Callable[..., Any], sizes: list[int], *batch: Any) -> list[dict[str, Any]]:
    return [row | {"looks": sizes} for row in rows(*batch)]


def level_at(rows: DataFrame, count: Callable[[DataFrame], int]) -> float:
    """The error rate of the look that a `stopping` stage has reached.

    Pooled seeds get the lowest of their rates.

    Args:
        rows: The stage's rows.
        count: How many cases were run to make the rows of one seed.
    """
    sizes, cases = rows["looks"].iloc[0], min(map(count, by_seed(rows)))
    return LEVEL * alpha_at(min(size for size in sizes if size >= cases), sizes)


def gate_verdict(gates: Iterable[Gate]) -> tuple[str, str] | None:
    """The verdict and its reason if any of the gates was not passed."""
    if not (missed := [gate for gate in gates if not gate.passed]):
        return None
    gate = min(missed, key=lambda gate: gate.unclear)
    if gate.unclear:
        return OPEN, f"a gate is too close to call ({gate.name})"
    return UNTESTABLE, f"a gate failed ({gate.name})"


def how_far(rows: DataFrame, used: int, unit: str) -> str:
    """Sentences on how many cases a `stopping` stage ran, and what that means for intervals."""
    sizes = rows["looks"].iloc[0]
    if len(sizes) == 1:
        return ""
    stopped = f"The run stopped after {used} of at most {sizes[-1]} {unit}. "
    wider = "The verdict's interval allows for stopping early, and so is wider than the tables'."
    return stopped + wider if used < sizes[-1] and "pooled_seed" not in rows else wider
