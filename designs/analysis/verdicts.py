"""The words of verdicts, and the rules that lead to them.

Every verdict is reached in the same order. A gate that did not pass bars it. Otherwise it follows
from the side of a bound on which the effect lies. `decide` does this for effects that must exceed a
smallest size, and `judge_effects` for paired contrasts with a predicted sign.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from math import isnan, nan
from typing import Literal, TypeVar

import pandas as pd

from bridgelens import stats

from .contrasts import Contrast
from .effects import Effect
from .estimates import ROUNDING, Row, row
from .gates import Gate
from .measures import in_words

Side = Literal["above", "below", "unclear", "unknown"]
Planned = TypeVar("Planned", bound=Contrast)

SUPPORTED, BORDERLINE, OPEN, UNDERMINED = "supported", "borderline", "not established", "undermined"
UNTESTABLE = "not testable"
_WEAKEST_FIRST = (UNDERMINED, OPEN, BORDERLINE, SUPPORTED)
SIDES = {
    SUPPORTED: "above",
    UNDERMINED: "below",
    BORDERLINE: "close to",
    OPEN: "not shown to be above or below",
}


def side_of(low: float, high: float, bound: float) -> Side:
    """On which side of a bound an interval lies."""
    return "above" if low > bound else "below" if high < bound else "unclear"


@dataclass(frozen=True)
class Judged:
    """An effect at one look, with the interval that sets it against its smallest size."""

    effect: Effect
    found: stats.Estimate

    @property
    def verdict(self) -> str:
        low, high, smallest = self.found.low, self.found.high, self.effect.smallest
        if (side := side_of(low, high, smallest)) != "unclear":
            return SUPPORTED if side == "above" else UNDERMINED
        return BORDERLINE if low >= smallest / 2 and high <= 1.5 * smallest else OPEN

    def in_words(self) -> str:
        """Its value and where that lies, as in "0.31 (0.22 to 0.40), above 0.1"."""
        if isnan(self.found.low):
            return f"{in_words(self.found)} ({self.found.note.removeprefix('no interval: ')})"
        return f"{in_words(self.found)}, {SIDES[self.verdict]} {self.effect.smallest:g}"


def judge_look(effect: Effect, level: float, n_tests: int = 1) -> Judged:
    """Bounds an effect at one look.

    Args:
        effect: The effect, on the cases so far.
        level: How often a verdict at this look may be wrong in one direction.
        n_tests: How many effects decide together. Support takes all of them, so that needs no
            correction. Any one can undermine, so their upper bounds share the level.
    """
    return Judged(effect, effect.bounded(level, level / n_tests))


def weakest(tests: Sequence[Judged]) -> Judged:
    """The test that decides for all, and whose verdict is therefore theirs."""

    def strength(one: Judged) -> tuple[int, float]:
        bound = one.found.high if one.verdict == UNDERMINED else one.found.low
        return _WEAKEST_FIRST.index(one.verdict), 0 if isnan(bound) else bound / one.effect.smallest

    return min(tests, key=strength)


@dataclass(frozen=True)
class Decision:
    """A verdict with its grounds.

    Attributes:
        verdict: Such as "supported".
        reason: Why, as a clause.
        deciding: The test that gave the verdict, unless something else did, such as a gate.
    """

    verdict: str
    reason: str
    deciding: Judged | None = None


def _explain_gate(gate: Gate) -> str:
    return f"a gate {'is too close to call' if gate.unclear else 'failed'} ({gate.name})"


def decide(
    gates: Iterable[Gate],
    tests: Sequence[Judged],
    explain_test: Callable[[Judged], str],
    explain_gate: Callable[[Gate], str] = _explain_gate,
) -> Decision:
    """The verdict on a claim that needs all of its gates to pass and all of its tests to hold.

    Args:
        gates: One that failed makes the claim not testable. One that is too close to call leaves
            it not established.
        tests: If the gates passed, the weakest of these gives the verdict.
        explain_test: The reason, if a test decides.
        explain_gate: The reason, if a gate does.
    """
    if missed := [gate for gate in gates if not gate.passed]:
        gate = min(missed, key=lambda gate: gate.unclear)
        return Decision(OPEN if gate.unclear else UNTESTABLE, explain_gate(gate))
    if not tests:
        return Decision(OPEN, "nothing was tested")
    deciding = weakest(tests)
    return Decision(deciding.verdict, explain_test(deciding), deciding)


@dataclass(frozen=True)
class Rule:
    """How a study decides on its paired contrasts.

    Attributes:
        by: What decides: the p after Holm's correction, or the uncorrected interval. Where there
            is no interval, the uncorrected p stands in.
        alpha: The level of a test.
        voids: Whether a doubt, such as a failed gate, makes a contrast not testable. Otherwise it
            is only noted.
        floor: A rate in the control from which no fall can be shown.
        unpredicted: The verdicts on a rise and a fall where neither was predicted.
    """

    by: Literal["holm", "interval"] = "holm"
    alpha: float = 0.05
    voids: bool = True
    floor: float = 0.05
    unpredicted: tuple[str, str] = ("higher", "lower")

    def side(
        self,
        interval: tuple[float, float] = (nan, nan),
        bound: float = 0.0,
        p: tuple[float, float] = (nan, nan),
    ) -> Side:
        """On which side of a bound an effect is shown to lie. `p` is for above, then below."""
        if self.by == "interval" and not isnan(interval[0]):
            return side_of(*interval, bound)
        if isnan(p[0]):
            return "unknown"
        return "above" if p[0] <= self.alpha else "below" if p[1] <= self.alpha else "unclear"

    def verdict(self, contrast: Contrast, effect: Effect, holm: float) -> str:
        found = effect.estimate
        p = holm if self.by == "holm" else found.p
        toward = (nan, nan) if isnan(p) else (p, 1.0) if found.estimate > 0 else (1.0, p)
        side = self.side((found.low, found.high), 0.0, toward)
        if side == "unknown":
            return "undecided"
        if side == "unclear":
            floored = contrast.predicted == "-" and effect.control <= self.floor
            return "no room to fall" if floored else "no clear difference"
        is_rounding = abs(found.estimate) < ROUNDING  # If it is steady, it passes the test.
        if contrast.predicted == ("-" if side == "above" else "+") and not is_rounding:
            return "against the prediction"
        if abs(found.estimate) < contrast.threshold or is_rounding:
            return "short of the threshold"
        return self.unpredicted[side == "below"] if contrast.predicted == "none" else "as predicted"


def judge_effects(
    effects: Mapping[Planned, Effect], doubts: Mapping[Planned, Sequence[str]], rule: Rule
) -> list[Row]:
    """A row for each contrast. One that cannot be tested still counts in its family."""
    adjusted: dict[Contrast, float] = {}
    for family in {contrast.family for contrast in effects} - {""}:
        tests = [c for c in effects if c.family == family and c.test == "difference"]
        adjusted |= zip(tests, stats.holm([effects[c].estimate.p for c in tests]), strict=True)
    rows = []
    for contrast, effect in effects.items():
        holm, notes = adjusted.get(contrast, nan), doubts[contrast]
        verdict = UNTESTABLE if notes and rule.voids else rule.verdict(contrast, effect, holm)
        more = {"evidence": contrast.evidence, "family": contrast.family, "verdict": verdict}
        rows.append(row(*contrast.key, effect.estimate, *notes, **more, p_holm=holm))
    return rows


def tabulate(estimates: pd.DataFrame, contrasts: Sequence[Contrast]) -> pd.DataFrame:
    """The contrasts' rows, as a report shows them."""
    found = estimates.set_index(["condition", "measure"]).loc[[c.key for c in contrasts]]
    named = {
        "contrast": [contrast.key[0] for contrast in contrasts],
        "measure": [contrast.measure for contrast in contrasts],
        "predicted": [{"+": "higher", "-": "lower"}.get(c.predicted, "") for c in contrasts],
    }
    columns = ["estimate", "low", "high", "n", "p_holm", "verdict", "note"]
    return pd.DataFrame(named).join(found[columns].reset_index(drop=True))
