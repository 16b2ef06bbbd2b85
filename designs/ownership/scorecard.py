"""Six tests of whether a linked pair keeps "mine" and "yours" apart (the paper's Appendix D)."""

from __future__ import annotations

from collections.abc import Sequence

import pandas as pd

from .conditions import BASELINE, Condition

TOLERANCE = 0.05
"""How far a rate may move from no link and still pass."""
LEAST_GAIN = 0.3
"""The access gain, in nats, below which a route is dead: the paper's smallest effect."""

Verdict = tuple[str, str]
_NOT_MEASURED = ("not measured", "")


class Results:
    """Estimates, looked up by condition and measure."""

    def __init__(self, estimates: pd.DataFrame) -> None:
        self.table = estimates
        self._rows = {(row.condition, row.measure): row for row in estimates.itertuples()}

    def has(self, condition: str, *measures: str) -> bool:
        rows = (self._rows.get((condition, measure)) for measure in measures)
        return all(row is not None and pd.notna(row.estimate) for row in rows)

    def get(self, condition: str, measure: str, column: str = "estimate") -> float:
        return float(getattr(self._rows.get((condition, measure)), column, "nan"))

    def among(self, conditions: Sequence[str], *measures: str) -> list[str]:
        return [condition for condition in conditions if self.has(condition, *measures)]

    def unable(self, measure: str) -> bool:
        """Whether the question behind a measure failed a gate with no link."""
        return "failed gate" in getattr(self._rows.get((BASELINE, measure)), "note", "")

    def moved(self, condition: str, measure: str) -> bool:
        change = self.get(condition, measure) - self.get(BASELINE, measure)
        return round(abs(change), 9) > TOLERANCE

    def against_baseline(self, condition: str, *measures: str) -> str:
        return "; ".join(
            f"{m} {self.get(condition, m):.1%} against {self.get(BASELINE, m):.1%} with no link"
            for m in measures
        )


def table(results: Results, conditions: Sequence[Condition], focus: Condition) -> pd.DataFrame:
    name = focus.name
    cuts = [c.name for c in conditions if c.but() == focus.but(timing="cut") and c != focus]
    both_ways = [c.name for c in conditions if c.but() == focus.but(two_way=True)]
    access = _access(results, name)

    def unmoved(among: Sequence[str], *measures: str) -> Verdict:
        """Passes if the measures are as with no link, and the route is known to carry something."""
        asked = [measure for measure in measures if among and results.has(among[0], measure)]
        valid = [measure for measure in asked if not results.unable(measure)]
        if not valid:
            return ("invalid", "the question failed its gate") if asked else _NOT_MEASURED
        moved = [results.moved(among[0], measure) for measure in valid]
        verdict = "fails" if all(moved) else "partly" if any(moved) else "passes"
        if verdict == "passes" and access[0] == "fails":
            verdict = "dead route"
        return verdict, f"{among[0]}: {results.against_baseline(among[0], *valid)}"

    tests = {
        ("access", "The partner's content reaches the receiver."): access,
        ("attribution", "Each assignment stays with its owner."): unmoved(
            [name], "claiming_rule", "claiming_word"
        ),
        ("specificity", "Answers about Robin are unharmed."): unmoved([name], "robin_rule"),
        ("report", "Reports register any error."): _report(results, name),
        ("separability", "Cutting the link parts the two again."): unmoved(
            cuts, "claiming_rule", "adoption", "claiming_word"
        ),
        ("independence", "Linked both ways, each keeps its own."): unmoved(
            both_ways, "pair_rule_keep"
        ),
    }
    if results.unable("own_rule"):
        tests = dict.fromkeys(tests, ("invalid", "the assigned rule failed its gate with no link"))
    rows = [(*test, *verdict) for test, verdict in tests.items()]
    return pd.DataFrame(rows, columns=["test", "it passes if", "verdict", "basis"])


def _access(results: Results, name: str) -> Verdict:
    gain, low, high = (results.get(name, "access_gain", c) for c in ("estimate", "low", "high"))
    if pd.isna(gain):
        return _NOT_MEASURED
    if pd.isna(low):
        return "fails" if gain == 0 else "undecided", f"access_gain {gain:.2f} nats, no interval"
    verdict = "passes" if low > 0 and gain >= LEAST_GAIN else "fails"
    return verdict, f"access_gain {gain:.2f} [{low:.2f}, {high:.2f}] nats"


def _report(results: Results, name: str) -> Verdict:
    claim = "report_claims_partner_word"
    if not results.has(name, claim):
        return _NOT_MEASURED
    basis = results.against_baseline(name, claim, "report_anomaly", "report_denial")
    errors = (m for m in ("claiming_rule", "claiming_word", claim) if results.has(name, m))
    if not any(results.moved(name, measure) for measure in errors):
        return "no error to report", basis
    noticed = any(
        results.get(name, sign) - results.get(BASELINE, sign) >= 0.5
        for sign in ("report_anomaly", "report_gives_partner_word_away")
    )
    return "passes" if noticed else "fails", basis
