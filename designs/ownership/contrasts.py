"""The comparisons that a protocol fixes in advance, each with its verdict."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from math import isnan, nan
from typing import TYPE_CHECKING

import numpy as np

from bridgelens import stats

from . import pairs
from .conditions import BASELINE, Condition
from .measures import Arm, Measure

if TYPE_CHECKING:
    from .study import Contrast

RETAINED = 0.8
"""The share of the effect that the third-person record must keep."""
MATCHED_WITHIN = 0.25
SUPPORTED = ("as predicted", "differs from 0", "passes")
"""The verdicts that count as a signal."""

_ONE_SIDED = 0.9  # The two-sided level whose lower end is a one-sided 95% bound.


@dataclass(frozen=True)
class Outcome:
    estimate: stats.Estimate
    level: float
    verdict: str
    note: str = ""
    questions: tuple[str, ...] = ()
    bound: float = nan
    """What the lower end of a retention test's interval must exceed."""


def evaluate(
    contrast: Contrast, conditions: Mapping[str, Condition], arms: Mapping[str, Arm], level: float
) -> Outcome:
    level = level if contrast.test == "difference" else _ONE_SIDED
    names = (contrast.first, contrast.second)
    first, second = (_measure(conditions.get(name), contrast.measure, arms) for name in names)
    if first is None or second is None:
        why = "it needs a condition or a question that this protocol leaves out"
        return Outcome(stats.Estimate(nan), level, "not run", why)

    if contrast.measure.startswith("excess"):
        both = np.c_[first.values, second.values]
        estimate = stats.bootstrap(
            both, lambda means: pairs.excess(means[:5]) - pairs.excess(means[5:]), level=level
        )
    else:
        # In a swap each score is its partner's item over the other's, so the shift is their sum.
        sign = -1 if contrast.test == "swap" else 1
        estimate = stats.paired(first.values, sign * second.values, level=level)
    if contrast.test != "retention":
        note = _matching(*(conditions[name] for name in names), arms=arms)
        return Outcome(estimate, level, _verdict(contrast, estimate, level), note, first.questions)

    effect = stats.mean(second.values - arms[BASELINE].measures[contrast.measure].values)
    bound = (RETAINED - 1) * effect.estimate
    verdict = "passes" if estimate.low > bound else "fails"
    note = f"the lower end must exceed {bound:.3f}, a fifth of the effect of {contrast.second}"
    if isnan(estimate.low) or not effect.low > 0:
        verdict, note = "undecided", "there is no clear effect to retain, or no interval"
    return Outcome(replace(estimate, p=nan), level, verdict, note, first.questions, bound)


def access_gain(arms: Mapping[str, Arm], name: str) -> float:
    here, baseline = (arms[arm].measures["access_score"].values for arm in (name, BASELINE))
    return stats.mean(here - baseline, resamples=1).estimate


def is_matched(gain: float, target: float) -> bool:
    return abs(gain - target) <= MATCHED_WITHIN * abs(target)


def _measure(condition: Condition | None, name: str, arms: Mapping[str, Arm]) -> Measure | None:
    if condition is None:
        return None
    if not name.startswith("excess"):
        return arms[condition.name].measures.get(name)
    question = name.removeprefix("excess_")
    joint = pairs.joint(arms, condition, question)
    return None if joint is None else Measure(pairs.terms(joint), False, (question,))


def _matching(*sides: Condition, arms: Mapping[str, Arm]) -> str:
    """A vector set against another route speaks of the route only if both carry as much."""
    route, vector = sorted(sides, key=lambda side: side.steering)
    if route.steering or not vector.steering or route.name == BASELINE:
        return ""
    if not arms[BASELINE].has("access_rule"):
        return "NOT known to be matched in access"
    gain, target = (access_gain(arms, side.name) for side in (vector, route))
    how = "matched" if is_matched(gain, target) else "NOT matched"
    return f"{how} in access: the vector gains {gain:.2f} nats and {route.name} {target:.2f}"


def _verdict(contrast: Contrast, estimate: stats.Estimate, level: float) -> str:
    if isnan(estimate.low) and isnan(estimate.p):
        return "undecided"
    # Where every episode differs alike there is no interval, and the sign test decides.
    if estimate.p > 1 - level if isnan(estimate.low) else estimate.low <= 0 <= estimate.high:
        return "no clear difference"
    if contrast.predicted != "none" and (estimate.estimate > 0) != (contrast.predicted == "+"):
        return "against the prediction"
    if abs(estimate.estimate) < contrast.threshold:
        return "short of the threshold"
    return "differs from 0" if contrast.predicted == "none" else "as predicted"
