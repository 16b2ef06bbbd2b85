"""What a study measures, and how its numbers are written."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from math import isnan
from numbers import Integral
from typing import Any, Literal, TypeVar, get_args

from bridgelens import BridgelensError

Unit = Literal["rate", "probability", "points", "nats", "number"]
HUNDREDTHS = {"rate": "%", "probability": "%", "points": " points"}
"""The units that are shown times 100, and what follows the number."""


@dataclass(frozen=True)
class Measure:
    """A quantity with one value for each episode.

    Attributes:
        name: Its name in trial rows and CSV files.
        label: What it is in plain words, for tables and figures.
        unit: "rate" is a share of answers, with an interval that holds near 0 and 1. It and
            "probability" are shown as percentages, "points" (a difference of those) as percentage
            points, and "nats" and "number" as they are.

    Example:
        >>> designs.Measure("right", "repeats the code").unit
        'rate'
    """

    name: str
    label: str
    unit: Unit = "rate"

    def __post_init__(self) -> None:
        if self.unit not in get_args(Unit):
            raise BridgelensError(
                f"The measure {self.name!r} has the unit {self.unit!r}. Choose from "
                f"{', '.join(get_args(Unit))}."
            )


PROBED = (
    Measure("accuracy", "accuracy"),
    Measure("control_accuracy", "accuracy on control tasks"),
    Measure("selectivity", "accuracy over control tasks", "points"),
    Measure("validation_accuracy", "accuracy on validation"),
)
"""What `bridgelens.probes` estimates of any probe."""

Declared = TypeVar("Declared", bound=Measure)


def by_name(measures: Iterable[Declared]) -> dict[str, Declared]:
    return {measure.name: measure for measure in measures}


def of_difference(unit: Unit) -> Unit:
    """The unit of a difference between two values."""
    return "points" if unit in HUNDREDTHS else unit


def format_as(value: float, unit: str, *, bare: bool = False) -> str:
    """A number with digits enough that 0.997 does not pass for 1, nor a small one for 0."""
    if unit in HUNDREDTHS:
        digits = f"{100 * value:.1g}" if 0 < abs(value) < 0.0005 else f"{100 * value:z.1f}"
        return digits + ("" if bare else HUNDREDTHS[unit])
    if isinstance(value, Integral):
        digits = str(value)
    elif 0 < abs(value) < 0.0005:
        digits = f"{value:.1e}"
    else:
        digits = f"{value:z.{3 if abs(value) < 10 else 2}f}"
    return f"{digits} nats" if unit == "nats" and not bare else digits


def percent(rate: float) -> str:
    """A rate in whole points, unless that would pass for never or always."""
    return format_as(min(rate, 0.999), "rate") if 0 < min(rate, 1 - rate) < 0.01 else f"{rate:.0%}"


def in_words(found: Any, unit: str = "") -> str:
    """An estimate in a sentence, with its interval if it has one. With no unit, to two decimals."""
    if isnan(found.estimate):
        return "undefined"
    low, high = (
        format_as(x, unit, bare=True) if unit else f"{x:z.2f}" for x in (found.low, found.high)
    )
    value = format_as(found.estimate, unit) if unit else f"{found.estimate:z.2f}"
    return f"{value} ({low} to {high})" if found.low <= found.high else value
