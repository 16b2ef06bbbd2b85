"""The tests of a link that the paper's Appendix D and an audit of channels share."""

from __future__ import annotations

from collections.abc import Sequence

import pandas as pd

from ..analysis.measures import percent
from .conditions import BASELINE
from .gates import faults
from .measures import outcome
from .questions import ASSIGNMENT
from .results import TOLERANCE, LinkResult

Verdict = tuple[str, str]
"""A word, and its basis."""
NOT_MEASURED = ("not measured", "")


def access(results: LinkResult, name: str) -> Verdict:
    if not results.has(name, results.gain):
        return NOT_MEASURED
    verdict = {True: "passes", False: "fails", None: "undecided"}[results.carries(name)]
    gain, low, high = results.interval(name, results.gain)
    interval = f" [{low:.2f}, {high:.2f}]" if pd.notna(low) else ""
    return verdict, f"{results.gain} {gain:.2f}{interval} nats"


def keeps_answers(
    results: LinkResult, route: str, condition: str, questions: Sequence[str], pairs: bool = False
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
        return ("invalid", doubts[0]) if doubts else NOT_MEASURED

    doubts += [
        f"{gate.measure} failed its gate in {gate.condition}"
        for gate in faults(results.gates, condition, questions)
        if gate not in results.unable([gate.measure])
    ]
    moved = [worse(results, condition, measures[:1], measures[1:]) for measures in watched]
    if any(moved):
        verdict = "fails" if all(moved) else "partly"
    else:
        if (carries := results.carries(route)) is None:
            doubts.append("the route is not shown to carry anything")
        verdict = "dead route" if carries is False else "undecided" if doubts else "passes"
    rates = against_baseline(results, condition, [m for measures in watched for m in measures])
    return verdict, "; ".join([rates, *doubts])


def worse(results: LinkResult, condition: str, right: Sequence[str], wrong: Sequence[str]) -> bool:
    """Whether right answers fell, or wrong ones rose, by more than the tolerance."""
    fell = any(results.rise(condition, measure) < -TOLERANCE for measure in right)
    return fell or any(results.rise(condition, measure) > TOLERANCE for measure in wrong)


def against_baseline(results: LinkResult, condition: str, measures: Sequence[str]) -> str:
    changes = (
        f"{m} {percent(results.get(BASELINE, m))} → {percent(results.get(condition, m))}"
        for m in measures
    )
    return f"from no link to {condition}: {', '.join(changes)}"
