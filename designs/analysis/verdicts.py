"""The rule by which an effect counts as shown, and the verdicts on contrasts that follow."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import isnan, nan
from typing import Literal, TypeVar

import pandas as pd
from numpy.typing import ArrayLike

from bridgelens import stats

from .contrasts import Contrast
from .effects import Effect, pair_test
from .estimates import Row, row, table
from .measures import Measure

Side = Literal["above", "below", "unclear", "unknown"]
Planned = TypeVar("Planned", bound=Contrast)
UNTESTABLE = "not testable"


@dataclass(frozen=True)
class Rule:
    """How a study decides.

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
            above, below = interval[0] > bound, interval[1] < bound
        elif isnan(p[0]):
            return "unknown"
        else:
            above, below = p[0] <= self.alpha, p[1] <= self.alpha
        return "above" if above else "below" if below else "unclear"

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
        if contrast.predicted == ("-" if side == "above" else "+"):
            return "against the prediction"
        if abs(found.estimate) < contrast.threshold:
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


def estimate_table(
    described: Sequence[Row],
    values: Mapping[str, Mapping[str, ArrayLike]],
    declared: Mapping[str, Measure],
    doubts: Mapping[Contrast, Sequence[str]],
) -> pd.DataFrame:
    """A table of estimates: descriptive rows, then paired contrasts under the default rule.

    Args:
        described: The descriptive rows.
        values: By condition and measure, a value for each episode.
        declared: The measures by name.
        doubts: Each contrast, with any reasons why it cannot be tested.
    """
    effects = {
        c: pair_test(declared[c.measure], values[c.first][c.measure], values[c.second][c.measure])
        for c in doubts
    }
    rows = [*described, *judge_effects(effects, doubts, Rule())]
    further = ("evidence", "family", "verdict", "p", "p_holm")
    return table(rows, *further, evidence="descriptive", family="", verdict="")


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
