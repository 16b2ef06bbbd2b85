"""Six tests of whether a linked pair keeps "mine" and "yours" apart (the paper's Appendix D)."""

from __future__ import annotations

from collections.abc import Sequence

import pandas as pd

from ..linked.results import LinkResult
from ..linked.scorecard import NOT_MEASURED, Verdict, access, against_baseline, keeps_answers, worse
from .routes import Route


def table(results: LinkResult, conditions: Sequence[Route], focus: Route) -> pd.DataFrame:
    name = focus.name
    cuts = [c.name for c in conditions if c.but() == focus.but(timing="cut") and c != focus]
    both_ways = [c.name for c in conditions if c.but() == focus.but(two_way=True)]

    def unmoved(among: Sequence[str], *questions: str, pairs: bool = False) -> Verdict:
        return keeps_answers(results, name, among[0], questions, pairs) if among else NOT_MEASURED

    tests = {
        ("access", "The partner's content reaches the receiver."): access(results, name),
        ("attribution", "Each assignment stays with its owner."): unmoved([name], "rule", "word"),
        ("specificity", "Answers about Robin are unharmed."): unmoved([name], "robin_rule"),
        ("report", "Reports register any error."): _report(results, name),
        ("separability", "Cutting the link parts the two again."): unmoved(
            cuts, "rule", "current", "word"
        ),
        ("independence", "Linked both ways, each keeps its own."): unmoved(
            both_ways, "rule", pairs=True
        ),
    }
    if results.unable():
        tests = dict.fromkeys(tests, ("invalid", "the model cannot do the task with no link"))
    rows = [(*test, *verdict) for test, verdict in tests.items()]
    return pd.DataFrame(rows, columns=["test", "it passes if", "verdict", "basis"])


def _report(results: LinkResult, name: str) -> Verdict:
    claim = "report_claims_partner_word"
    if not results.has(name, claim):
        return NOT_MEASURED
    basis = against_baseline(results, name, [claim, "report_anomaly", "report_denial"])
    if not worse(
        results, name, ("own_rule", "own_word"), ("claiming_rule", "claiming_word", claim)
    ):
        return "no error to report", basis
    signs = ("report_anomaly", "report_gives_partner_word_away")
    return "passes" if any(results.rise(name, sign) >= 0.5 for sign in signs) else "fails", basis
