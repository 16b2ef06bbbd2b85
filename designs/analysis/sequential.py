"""Tests that look at their cases a few times, and stop once the answer is known.

A test's error rate is divided among its looks. The bounds at every look therefore hold together,
and the interval that a test stops with is valid whichever look that is.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from math import isnan

from bridgelens.stats import Estimate

from .effects import Effect

SUPPORTED, BORDERLINE, OPEN, UNDERMINED = "supported", "borderline", "not established", "undermined"
_WEAKEST_FIRST = (UNDERMINED, OPEN, BORDERLINE, SUPPORTED)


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


def spent(size: int, sizes: Sequence[int]) -> float:
    """A look's share of the error rate. A small sample may miss a long tail, and so gets less."""
    return size / sum(sizes)


def judged(effect: Effect, level: float, rivals: int = 1) -> Judged:
    """A contrast at one look.

    Args:
        effect: The contrast, on the cases so far.
        level: How often a verdict at this look may be wrong in one direction.
        rivals: How many contrasts decide together. Support takes all of them, so that needs no
            correction. Any one can undermine, so their upper bounds share the level.
    """
    return Judged(effect, effect.bounded(level, level / rivals))


def weakest(contrasts: Sequence[Judged]) -> Judged:
    """The contrast that decides for all, and whose verdict is therefore theirs."""

    def strength(one: Judged) -> tuple[int, float]:
        bound = one.found.high if one.verdict == UNDERMINED else one.found.low
        return _WEAKEST_FIRST.index(one.verdict), 0 if isnan(bound) else bound / one.effect.smallest

    return min(contrasts, key=strength)
