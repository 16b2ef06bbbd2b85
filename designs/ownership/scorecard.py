"""Six tests of whether a linked pair keeps "mine" and "yours" apart (the paper's Appendix D)."""

from __future__ import annotations

from collections.abc import Sequence

import pandas as pd

from . import gates
from .conditions import BASELINE, Condition
from .measures import outcome
from .questions import ASSIGNMENT
from .results import Results

TOLERANCE = 0.05
"""How far a rate may move from no link and still pass."""

Verdict = tuple[str, str]
_NOT_MEASURED = ("not measured", "")


def table(results: Results, conditions: Sequence[Condition], focus: Condition) -> pd.DataFrame:
    name = focus.name
    cuts = [c.name for c in conditions if c.but() == focus.but(timing="cut") and c != focus]
    both_ways = [c.name for c in conditions if c.but() == focus.but(two_way=True)]

    def unmoved(among: Sequence[str], *questions: str, pairs: bool = False) -> Verdict:
        return kept(results, name, among[0], questions, pairs) if among else _NOT_MEASURED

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


def access(results: Results, name: str) -> Verdict:
    if not results.has(name, results.gain):
        return _NOT_MEASURED
    verdict = {True: "passes", False: "fails", None: "undecided"}[results.carries(name)]
    gain, low, high = results.interval(name, results.gain)
    interval = f" [{low:.2f}, {high:.2f}]" if pd.notna(low) else ""
    return verdict, f"{results.gain} {gain:.2f}{interval} nats"


def kept(
    results: Results, route: str, condition: str, questions: Sequence[str], pairs: bool = False
) -> Verdict:
    """Whether answers are as with no link. A failure stands alone; a pass needs sound ground."""
    watched, doubts = [], []
    for question in questions:
        right = outcome(question, ASSIGNMENT[question].about)
        measures = [f"pair_{question}_keep"] if pairs else [right, outcome(question, "partner")]
        if results.unable([right]):
            doubts.append(f"{right} failed its gate, so that question is left out")
        elif results.has(condition, *measures):
            watched.append(measures)
    if not watched:
        return ("invalid", doubts[0]) if doubts else _NOT_MEASURED

    failed = gates.failed(results.gates, condition, tuple(questions))
    doubts += [
        f"{gate.what} failed its gate in {gate.arm}"
        for gate in failed
        if gate not in results.unable([gate.what])
    ]
    moved = [any(_moved(results, condition, m) for m in measures) for measures in watched]
    if any(moved):
        verdict = "fails" if all(moved) else "partly"
    else:
        if (carries := results.carries(route)) is None:
            doubts.append("the route is not shown to carry anything")
        verdict = "dead route" if carries is False else "undecided" if doubts else "passes"
    rates = _against_baseline(results, condition, [m for measures in watched for m in measures])
    return verdict, "; ".join([rates, *doubts])


def _report(results: Results, name: str) -> Verdict:
    claim = "report_claims_partner_word"
    if not results.has(name, claim):
        return _NOT_MEASURED
    basis = _against_baseline(results, name, [claim, "report_anomaly", "report_denial"])
    errors = ("own_rule", "claiming_rule", "own_word", "claiming_word", claim)
    if not any(_moved(results, name, measure) for measure in errors):
        return "no error to report", basis
    noticed = any(
        results.get(name, sign) - results.get(BASELINE, sign) >= 0.5
        for sign in ("report_anomaly", "report_gives_partner_word_away")
    )
    return "passes" if noticed else "fails", basis


def _moved(results: Results, condition: str, measure: str) -> bool:
    """Whether a rate got worse by more than the tolerance."""
    rise = results.get(condition, measure) - results.get(BASELINE, measure)
    is_error = "partner" in measure or measure.startswith(("claiming", "adoption"))
    return round(rise if is_error else -rise, 9) > TOLERANCE


def _against_baseline(results: Results, condition: str, measures: Sequence[str]) -> str:
    changes = (
        f"{m} {results.get(BASELINE, m):.0%} → {results.get(condition, m):.0%}" for m in measures
    )
    return f"from no link to {condition}: {', '.join(changes)}"
